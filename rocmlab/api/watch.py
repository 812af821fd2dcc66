"""`rocmlab.watch`: the recorder, for a model that lives in the caller's own process."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocmlab.api.answer_files import Investigation
from rocmlab.engine.sweep import now
from rocmlab.investigation.investigate.answer import CUT_GAP, gaps_of
from rocmlab.investigation.program.ending import CAUGHT, RunEnd
from rocmlab.investigation.recording.call_summary import seen_in
from rocmlab.investigation.recording.culprits import culprits
from rocmlab.investigation.recording.journals import Journals
from rocmlab.knowledge.variables import variables
from rocmlab.model.errors import DEVICE_ERROR, LabError, one_line
from rocmlab.views.view import Displayed, View
from rocmlab.worker import describe
from rocmlab.worker.recorder.start import recording
from rocmlab.worker.recorder.watcher import Orders

_UNSEEN = "The GPU had gone on before its NaN was noticed. `rocmlab.watch(wait=True)` judges that call."


class Watching(Displayed):
    """Once its block has ended, it has what `rocmlab.investigate` returns, but no workaround or files."""

    _found: Investigation | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._found is None:
            raise LabError("the watching has not ended; read this after its `with` block")
        return getattr(self._found, name)

    def view(self) -> View:
        view: View = self.__getattr__("view")()
        return view

    def __repr__(self) -> str:
        return "<Watching>" if self._found is None else repr(self._found)


def _found(journals: Journals, error: BaseException | None) -> Investigation:
    journals.read()
    said = one_line(error) if isinstance(error, Exception) else ""
    end = (
        RunEnd("", "error", status=1, log=said, exception=said)
        if said
        else RunEnd("", status=None if error else 0)
    )
    if not said and (caught := journals.first_kernel_error()):
        end = replace(end, failure="error", cause=CAUGHT, exception=caught)
    seen, culprit = seen_in(journals), next(iter(culprits(journals, end)), None)
    gaps = gaps_of(seen, CUT_GAP if end.status is None else "")
    outcome = culprit.outcome if culprit else "script" if said else "healthy"
    doubtful = gaps if outcome == "healthy" else culprit and culprit.how == "given" and seen.unseen_kernels
    devices = [name for name in seen.devices if name.startswith(("cpu", "cuda"))] or ["cpu"]
    return Investigation(
        "The block",
        "unknown" if doubtful or (DEVICE_ERROR.search(said) and not culprit) else outcome,
        seen,
        tuple(describe.machines(device, list(variables()))[0] for device in devices),
        ending=None,
        culprit=culprit,
        notes=(
            *seen.notes,
            *([f"The block raised {said}"] if said and culprit else []),
            *([_UNSEEN] if culprit and culprit.how == "unseen" else []),
        ),
        created=now(),
        end=end,
        gaps=gaps,
    )


@contextmanager
def watch(*, wait: bool = False) -> Iterator[Watching]:
    """`with rocmlab.watch() as seen:` judges the calls of its block. Afterwards, `seen` shows the answer.

    It runs in this process, so a crash takes the kernel with it; `rocmlab.investigate` survives one. With
    `wait`, a GPU is waited for after every call, which is slower and catches each NaN with its inputs.
    """
    if "torch" not in sys.modules:
        raise LabError("import torch before rocmlab.watch(); for a script, use rocmlab.investigate")
    watching, error = Watching(), None
    with tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as folder:
        try:
            with recording(Orders(folder, waits=wait)):
                yield watching
        except BaseException as raised:
            error = raised
            raise
        finally:
            watching._found = _found(Journals(Path(folder)), error)
