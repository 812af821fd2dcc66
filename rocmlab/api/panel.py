"""The live panel, and what its buttons do."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

from rocmlab.api.capture import capture_in, script_path, split_arguments
from rocmlab.api.compare import compare, under_each
from rocmlab.api.issue import issue_for
from rocmlab.api.live import Panel, Selection, Step
from rocmlab.api.run import Run
from rocmlab.api.sweeps import RECORDED, PathLike
from rocmlab.engine.pool import Options
from rocmlab.engine.stop import Stop
from rocmlab.engine.variables import EnvGrid
from rocmlab.investigation.capture.script import Program
from rocmlab.investigation.script import script
from rocmlab.investigation.shrink import shrink
from rocmlab.investigation.workaround import akin, search
from rocmlab.views import script as script_view
from rocmlab.views import shrink as shrink_view
from rocmlab.views import workaround as workaround_view
from rocmlab.views.view import View, render


def _workaround(chosen: Selection, text: str, stop: Stop) -> View:
    others = akin(chosen.run, chosen.result)
    return workaround_view.view(search(chosen.pool, chosen.machine, chosen.result, others=others, stop=stop))


def _shrink(chosen: Selection, text: str, stop: Stop) -> View:
    return shrink_view.view(shrink(chosen.pool, chosen.machine, chosen.result, stop=stop))


def _script(chosen: Selection, text: str, stop: Stop) -> View:
    return script_view.view(script(chosen.pool, chosen.machine, chosen.result, stop=stop))


def _report(chosen: Selection, text: str, stop: Stop) -> View:
    issue = issue_for(chosen.pool, chosen.machine, chosen.run, chosen.result, stop)
    encoded = base64.b64encode(issue.encode(errors="replace")).decode()
    return View("An issue, ready to file.", (render("download.html.j2", text=issue, encoded=encoded),))


def _compare(chosen: Selection, text: str, stop: Stop) -> View:
    if text.startswith(RECORDED) or {".jsonl", ".json", ".gz"} & set(Path(text).suffixes):
        return compare(text, chosen.run).view()
    cases = [result.case for result in chosen.run.results]
    (other,) = under_each(cases, [text], chosen.machine.device, Options(stop=stop))
    stop.check()
    return compare(other, chosen.run).view()


def _capture(chosen: Selection, text: str, stop: Stop) -> Run:
    path, *arguments = [text] if Path(text).is_file() else split_arguments(text)
    return capture_in(chosen.pool, Program(script_path(path, None), args=arguments), Options(stop=stop))


STEPS = (
    Step("Workaround", "Try changes on the selected case: what mends it, or speeds it up.", _workaround),
    Step("Shrink", "Find the smallest case that fails in the same way.", _shrink, needs_finding=True),
    Step("Script", "Write a torch-only script that shows the fault.", _script, needs_finding=True),
    Step("Report", "Write an issue that is ready to file.", _report, needs_finding=True),
    Step(
        "Compare",
        "Compare these cases with an earlier build.",
        _compare,
        asks="Another Python, or a run file",
    ),
    Step("Capture", "Run a script, and show its calls here.", _capture, asks="A script and its arguments"),
)


def explore(
    op: str, *, env: EnvGrid = None, python: PathLike | None = None, device: str | None = None, **axes: Any
) -> Panel:
    """The live panel for `op`. The arguments are those of `run`, and set where its toggles start."""
    return Panel(op, axes, env, python, device, STEPS)
