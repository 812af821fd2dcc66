"""Readers of the variables, switches, operator faults and GPUs that `data/` describes."""
