"""The commands that ROCm's libraries log: from a log to cases, and from a case to commands."""
