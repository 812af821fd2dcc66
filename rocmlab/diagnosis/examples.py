"""Forwards."""

from rocmlab.diagnosis.sources import example_log, example_logs

example = example_log  # FORWARD
examples = example_logs  # FORWARD
