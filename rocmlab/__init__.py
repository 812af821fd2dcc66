"""From a PyTorch failure on an AMD GPU to its cause, a proven workaround and a report.

The names in `__all__` are the public interface; every submodule is private. They load on first
use, so that importing the package stays quick.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rocmlab.api.capture import capture
    from rocmlab.api.compare import compare
    from rocmlab.api.diagnosis import diagnose
    from rocmlab.api.dispatch import why
    from rocmlab.api.doctor import doctor, probe
    from rocmlab.api.examples import example
    from rocmlab.api.investigate import investigate
    from rocmlab.api.notebook import gate, parameters
    from rocmlab.api.reducing import script, shrink
    from rocmlab.api.replay import replay
    from rocmlab.api.reports import report
    from rocmlab.api.run import Run
    from rocmlab.api.studies import hunt, study
    from rocmlab.api.sweeps import load, run
    from rocmlab.api.watch import watch
    from rocmlab.api.workaround import workaround
    from rocmlab.lab.explore import explore
    from rocmlab.lab.investigation_form import investigation_form
    from rocmlab.lab.start_page import start
    from rocmlab.model.errors import LabError

__all__ = [
    "LabError",
    "Run",
    "capture",
    "compare",
    "diagnose",
    "doctor",
    "example",
    "explore",
    "gate",
    "hunt",
    "investigate",
    "investigation_form",
    "load",
    "parameters",
    "probe",
    "replay",
    "report",
    "run",
    "script",
    "shrink",
    "start",
    "study",
    "watch",
    "why",
    "workaround",
]
_HOMES = {
    "LabError": "model.errors",
    "Run": "api.run",
    "run": "api.sweeps",
    "load": "api.sweeps",
    "start": "lab.start_page",
    "explore": "lab.explore",
    "report": "api.reports",
    "parameters": "api.notebook",
    "gate": "api.notebook",
    "doctor": "api.doctor",
    "probe": "api.doctor",
    "hunt": "api.studies",
    "study": "api.studies",
    "why": "api.dispatch",
    "replay": "api.replay",
    "capture": "api.capture",
    "investigate": "api.investigate",
    "investigation_form": "lab.investigation_form",
    "watch": "api.watch",
    "example": "api.examples",
    "shrink": "api.reducing",
    "workaround": "api.workaround",
    "script": "api.reducing",
    "compare": "api.compare",
    "diagnose": "api.diagnosis",
}


def __dir__() -> list[str]:
    return sorted(__all__)


def load_ipython_extension(shell: Any) -> None:
    """Importing rocmlab in a notebook does this, as `%load_ext rocmlab` does."""

    def rocmlab(line: str, cell: str) -> Any:
        """Run the cell in a process of its own, under a panel of toggles.

        %%rocmlab [NAME=A,B ...] [--env NAME=0,1] [--switch vendor=on,off] [--python PATH] [--repeat N]
                  [--fail-pattern REGEX] [--check COMMAND] [--timeout S] [--cwd FOLDER]
                  [--device DEVICE] [--yes]
        """
        return import_module("rocmlab.lab.magic").cell_panel(line, cell, shell.user_ns)

    rocmlab._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]  # $ and {} are a pattern's own
    shell.register_magic_function(rocmlab, "cell")


if _shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
    load_ipython_extension(_shell)

if not TYPE_CHECKING:  # else a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rocmlab' has no attribute {name!r}")
        return getattr(import_module(f"rocmlab.{_HOMES[name]}"), name)
