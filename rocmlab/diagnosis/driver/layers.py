"""Forwards."""

from rocmlab.diagnosis.library_commands.layers import LoggedLayer, SkippedCommand
from rocmlab.diagnosis.library_commands.layers import read_layers as read_layers  # FORWARD

Layer = LoggedLayer  # FORWARD
Skipped = SkippedCommand  # FORWARD
