"""`rocmlab.watch`: the recorder, for a model that lives in the caller's own process."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rocmlab.api.investigate import Investigation
from rocmlab.investigation.recording.journals import Journals
from rocmlab.investigation.watch import answer_for_block
from rocmlab.model.errors import LabError
from rocmlab.views.document import Document, Documented
from rocmlab.worker.recorder.watcher import RecorderOptions
from rocmlab.worker.start_recorder import recording


class Watching(Documented):
    """The result of `watch`.

    Once its block has ended, it has what `rocmlab.investigate` returns, but no workaround or files.
    """

    _investigation: Investigation | None = None

    def _ended(self) -> Investigation:
        if self._investigation is None:
            raise LabError("the watching has not ended; read this after its `with` block")
        return self._investigation

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._ended(), name)

    def document(self) -> Document:
        return self._ended().document()

    def __repr__(self) -> str:
        return "<Watching>" if self._investigation is None else repr(self._investigation)


@contextmanager
def watch(*, wait: bool = False) -> Iterator[Watching]:
    """Judge the calls of a block: after `with rocmlab.watch() as seen:`, `seen` shows the answer.

    It runs in this process, so a crash takes the kernel with it; `rocmlab.investigate` survives one. With
    `wait`, a GPU is waited for after every call, which is slower and catches each NaN with its inputs.
    """
    if "torch" not in sys.modules:
        raise LabError("import torch before rocmlab.watch(); for a script, use rocmlab.investigate")
    watching, error = Watching(), None
    with tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as folder:
        try:
            with recording(RecorderOptions(folder, waits=wait)):
                yield watching
        except BaseException as raised:
            error = raised
            raise
        finally:
            watching._investigation = investigation_of_block(Journals(Path(folder)), error)


def investigation_of_block(journals: Journals, error: BaseException | None) -> Investigation:
    """Return what a block's journals show, in the form that `investigate` returns."""
    return Investigation(**vars(answer_for_block(journals, error)))
