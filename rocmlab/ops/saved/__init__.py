"""Files of real tensors. One may come from a stranger, so `torch.load` never sees it.

Repro scripts print the readers, which therefore use only functions, numbers and the standard library.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

from rocmlab.model.call import Call
from rocmlab.model.case import show
from rocmlab.model.errors import OUT_OF_MEMORY, LabError, one_line
from rocmlab.ops.saved.pickled import read_pickled
from rocmlab.ops.saved.plain import SUFFIX, read_safetensors


def reader(path: str) -> Callable[[str], dict[str, Any]]:
    """By name, so that a script can be written where the file is not."""
    return read_safetensors if path.lower().endswith(SUFFIX) else read_pickled


def reason(error: Exception) -> str:
    """Why a reader gave up."""
    said = getattr(error, "strerror", None) or (str(error)[:200] if type(error) is ValueError else "")
    return said or "it is damaged, or not a file of plain tensors"


def load(call: Call) -> dict[str, Any]:
    """The call's saved tensors, which fit it."""
    try:
        if Path(call.saved).exists() and not Path(call.saved).is_file():  # a pipe would never end
            raise ValueError("it is not a file")
        saved = reader(call.saved)(call.saved)
    except Exception as error:
        if OUT_OF_MEMORY.search(one_line(error)):
            raise
        raise LabError(f"cannot load the saved tensors {call.saved}: {reason(error)}") from None
    if call.used and not saved.keys() & call.used.keys():
        raise LabError(f"{call.saved} has none of this case's tensors, which are {', '.join(call.used)}")
    for name, spec in call.used.items():
        if name in saved and getattr(saved[name], "shape", None) != spec.shape:
            raise LabError(
                f"the saved {name} does not have the shape {show(spec.shape)} that this case needs"
            )
    return saved
