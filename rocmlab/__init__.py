"""From a PyTorch failure on an AMD GPU to its cause, a proven workaround and a report.

The names in `__all__` are the public interface; every submodule is private. They load on first
use, so that importing the package stays quick. A new one gets a line in `_HOMES`, and an import for
type checkers and editors, which cannot read that table. No module or folder here may have a public name:
importing it would hide the function.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rocmlab.api.applications import applications as applications
    from rocmlab.api.bisect import bisect as bisect
    from rocmlab.api.builds import builds as builds
    from rocmlab.api.capture import capture as capture
    from rocmlab.api.compare import compare as compare
    from rocmlab.api.doctor import doctor as doctor
    from rocmlab.api.doctor import probe as probe
    from rocmlab.api.environments import environments as environments
    from rocmlab.api.example import example as example
    from rocmlab.api.gate import gate as gate
    from rocmlab.api.gate import parameters as parameters
    from rocmlab.api.investigate import investigate as investigate
    from rocmlab.api.load import load as load
    from rocmlab.api.replay import replay as replay
    from rocmlab.api.report import report as report
    from rocmlab.api.results import Run as Run
    from rocmlab.api.run import run as run
    from rocmlab.api.shrink import script as script
    from rocmlab.api.shrink import shrink as shrink
    from rocmlab.api.studies import hunt as hunt
    from rocmlab.api.studies import study as study
    from rocmlab.api.watch import watch as watch
    from rocmlab.api.why import why as why
    from rocmlab.api.workaround import workaround as workaround
    from rocmlab.lab.bisection_form import bisection_form as bisection_form
    from rocmlab.lab.diagnose import diagnose as diagnose
    from rocmlab.lab.investigation_form import investigation_form as investigation_form
    from rocmlab.lab.panel.explore import explore as explore
    from rocmlab.lab.start_page import start as start
    from rocmlab.model.errors import LabError as LabError

_HOMES = {
    "LabError": "model.errors",
    "Run": "api.results",
    "applications": "api.applications",
    "bisect": "api.bisect",
    "bisection_form": "lab.bisection_form",
    "builds": "api.builds",
    "capture": "api.capture",
    "compare": "api.compare",
    "diagnose": "lab.diagnose",
    "doctor": "api.doctor",
    "environments": "api.environments",
    "example": "api.example",
    "explore": "lab.panel.explore",
    "gate": "api.gate",
    "hunt": "api.studies",
    "investigate": "api.investigate",
    "investigation_form": "lab.investigation_form",
    "load": "api.load",
    "parameters": "api.gate",
    "probe": "api.doctor",
    "replay": "api.replay",
    "report": "api.report",
    "run": "api.run",
    "script": "api.shrink",
    "shrink": "api.shrink",
    "start": "lab.start_page",
    "study": "api.studies",
    "watch": "api.watch",
    "why": "api.why",
    "workaround": "api.workaround",
}

if not TYPE_CHECKING:  # a type checker would accept any name, given `__getattr__`
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rocmlab' has no attribute {name!r}")
        return getattr(import_module(f"rocmlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)


def _offer_to_share(view: Any) -> None:
    from rocmlab.lab.widgets.output import offer_to_share

    offer_to_share(view)


def load_ipython_extension(shell: Any) -> None:
    """Register `%%rocmlab`, and the Share button above each result.

    Importing rocmlab in a notebook does this, as `%load_ext rocmlab` does. Neither loads before it is used.
    """
    from rocmlab.views.hooks import before_display

    def rocmlab(line: str, cell: str) -> Any:
        """Run the cell in a process of its own, under a panel of toggles.

        %%rocmlab [NAME=A,B ...] [--env NAME=0,1] [--switch vendor=on,off] [--python PATH] [--repeat N]
                  [--fail-pattern REGEX] [--check COMMAND] [--request COMMAND] [--timeout S] [--cwd FOLDER]
                  [--build BUILD] [--index-url URL] [--device DEVICE] [--against-eager] [--name NAME] [--yes]
        """
        return import_module("rocmlab.lab.magic").cell_panel(line, cell, shell.user_ns)

    rocmlab._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]  # $ and {} are a pattern's own
    shell.register_magic_function(rocmlab, "cell")
    if _offer_to_share not in before_display:
        before_display.append(_offer_to_share)


if _shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
    load_ipython_extension(_shell)
