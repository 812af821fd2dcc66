"""From a PyTorch failure on an AMD GPU to its cause, a proven workaround and a report.

The names in `__all__` are the public interface; every submodule is private. They load on first
use, so that importing the package stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rocmlab.api.capture import capture
    from rocmlab.api.compare import compare
    from rocmlab.api.diagnosis import diagnose
    from rocmlab.api.dispatch import why
    from rocmlab.api.doctor import doctor, probe
    from rocmlab.api.examples import example
    from rocmlab.api.investigate import script, shrink, workaround
    from rocmlab.api.notebook import gate, parameters
    from rocmlab.api.panel import explore
    from rocmlab.api.replay import replay
    from rocmlab.api.reports import report
    from rocmlab.api.run import Run
    from rocmlab.api.studies import hunt, study
    from rocmlab.api.sweeps import load, run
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
    "load",
    "parameters",
    "probe",
    "replay",
    "report",
    "run",
    "script",
    "shrink",
    "study",
    "why",
    "workaround",
]
_HOMES = {
    "LabError": "model.errors",
    "Run": "api.run",
    "run": "api.sweeps",
    "load": "api.sweeps",
    "explore": "api.panel",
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
    "example": "api.examples",
    "shrink": "api.investigate",
    "workaround": "api.investigate",
    "script": "api.investigate",
    "compare": "api.compare",
    "diagnose": "api.diagnosis",
}


def __dir__() -> list[str]:
    return sorted(__all__)


if not TYPE_CHECKING:  # else a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rocmlab' has no attribute {name!r}")
        return getattr(import_module(f"rocmlab.{_HOMES[name]}"), name)
