"""Which known application a program is."""

from __future__ import annotations

from pathlib import Path

from rocmlab.investigation.program.program import Program
from rocmlab.knowledge.applications import Application, applications


def application_of(program: Program) -> Application | None:
    """Return the application that a program starts, if rocmlab knows it."""
    script = Path(program.path)
    if script.name == "main.py" and (script.parent / "comfy" / "cli_args.py").is_file():
        return applications()["comfyui"]
    return None
