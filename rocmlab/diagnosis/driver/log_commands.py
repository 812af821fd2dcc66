"""Forwards."""

from rocmlab.diagnosis.library_commands.parsing import OPERATOR_BY_FORMAT

READERS = OPERATOR_BY_FORMAT  # FORWARD
