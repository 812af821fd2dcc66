"""Forwards."""

from rocmlab.diagnosis.library_commands.writing import library_commands as library_commands  # FORWARD
from rocmlab.model.case import Case
from rocmlab.ops.core.logs import MIOPEN_DRIVER


def driver_commands(case: Case) -> list[str]:  # TEMPORARY: only tests call it; call library_commands
    """Return the case's commands if they are MIOpenDriver's."""
    commands = library_commands(case)
    return commands if any(MIOPEN_DRIVER in command for command in commands) else []
