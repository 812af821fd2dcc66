"""Whether a custom operator may be called again: what it does besides computing its results.

Its schema and arguments tell a part. The rest shows while it runs: to a profile function, in its Python code,
and in the generators of random numbers. What a compiled kernel keeps to itself cannot be seen.
"""

from __future__ import annotations

import random
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable

from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named

RANDOM = "it draws random numbers"
COMMUNICATES = "it may communicate with other processes, and cannot be repeated by one"
STATEFUL = "it has a state of its own, which repeating it would change"
SIDE_EFFECT = "it has a side effect, which must not be repeated"
ADDRESSES = "it passes on addresses of memory, which copies do not have"

LEAST_ADDRESS = 1 << 40  # no size or index is as large
DEPTH, MOST_VALUES = 3, 2000  # of the Python objects that are compared, for each function
_COMMUNICATING_NAME = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_?scatter|custom_ar|shmem|[nr]ccl|symm_mem|deep_?ep"
    r"|(\b|_)(broadcast|i?send|i?recv|barrier|collective|a2a|p2p)(\b|_)"
)
_STATE_ARGUMENT = re.compile(r"(^|_)(name|comm|handle|ptrs?|stream)$")  # it stands for what the library holds
_OUTPUT_FUNCTION = re.compile(r"print|write(lines)?|send(all|to|msg)?|system|fork_exec|posix_spawn|tofile")
_FILE_FUNCTIONS = ("remove", "unlink", "rename", "replace", "mkdir", "rmdir")  # of the `os` module
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Refused(BaseException):
    """A repeated call was about to do what must not be done twice. The operator's own `except` lets it by."""


def why_not_repeated(traits: Traits, arguments: Named) -> str:
    """Return what in a call's schema or arguments forbids repeating it. The text is empty if nothing does."""
    values = torch.utils._pytree.tree_leaves(list(arguments.values()))
    if traits.is_collective or _COMMUNICATING_NAME.search(traits.label.lower()):
        return COMMUNICATES
    if traits.random or any(isinstance(value, torch.Generator) for value in values):
        return RANDOM
    if not (traits.function._schema.returns or traits.writes):
        return SIDE_EFFECT
    effects = getattr(sys.modules.get("torch._higher_order_ops.effects"), "_get_effect", None)
    if effects and effects(traits.function):
        return SIDE_EFFECT
    known = (*_PLAIN, torch.Tensor, torch.dtype, torch.device, torch.layout, torch.memory_format)
    is_named = (_STATE_ARGUMENT.search(name) for name, v in arguments.items() if isinstance(v, (str, int)))
    if any(is_named) or not all(isinstance(value, known) for value in values):
        return "an argument stands for a state that its library keeps, which repeating it could change"
    tables = (t for t in tensors_in(values) if t.dtype in (torch.int64, torch.uint64) and t.numel())
    numbers = [*(v for v in values if type(v) is int), *(int(t.view(torch.int64).max()) for t in tables)]
    return ADDRESSES if any(LEAST_ADDRESS <= number < 1 << 57 for number in numbers) else ""


def _random_states(device: Any) -> list[Any]:
    """Return the states of the global generators, in a form that can be compared."""
    states: list[Any] = [torch.get_rng_state().tolist(), random.getstate()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device).tolist())
    if numpy_random := sys.modules.get("numpy.random"):
        states.append(str(numpy_random.get_state()))
    return states


def _add_state(value: Any, depth: int, found: list[Any]) -> None:
    """Add to `found` what a value holds. Two such lists are equal if nothing there has changed."""
    kind = type(value)
    found.append(repr(value) if kind is float else value if kind in _PLAIN else id(value))
    package = str(kind.__module__).partition(".")[0]
    if kind in _PLAIN or not depth or len(found) > MOST_VALUES or package in ("triton", "logging"):
        return
    if hasattr(kind, "__next__") or kind.__name__ in ("Generator", "Random", "RandomState"):
        found.append(object())  # whether it has moved on cannot be seen
    elif package == "numpy" and hasattr(value, "tobytes"):
        found.append(hash(value.tobytes()))
    elif isinstance(value, (dict, list, tuple, set, deque)):
        found.append(len(value))
        for item in list(islice(dict.values(value) if isinstance(value, dict) else value, MOST_VALUES)):
            _add_state(item, depth - 1, found)
    elif not isinstance(value, (ModuleType, torch.Tensor)) and (
        package != "torch" or hasattr(kind, "forward")
    ):
        attributes = getattr(value, "__dict__", {})
        is_code = isinstance(value, (type, FunctionType))  # only its own plain attributes count
        for item in list(attributes.values()):
            _add_state(item, 0 if is_code else depth - 1, found)


def _state_of(frame: FrameType) -> list[Any]:
    """Return what the global variables, the closure and the object that a function uses hold."""
    code, variables, found = frame.f_code, frame.f_locals, []  # type: ignore[var-annotated]
    values = [frame.f_globals.get(name) for name in code.co_names]
    for module in [value for value in values if isinstance(value, ModuleType)]:
        if _kind_of_code(module.__name__, str(vars(module).get("__file__"))) == "own":
            values += [vars(module).get(name) for name in code.co_names]
    for value in (*values, *(variables.get(name) for name in (*code.co_freevars, "self"))):
        _add_state(value, DEPTH, found)
    return found


@cache
def _kind_of_code(module: str, path: str) -> str:
    """Return whose code a module has: the operator's `own`, a `launcher` of kernels, or another kind."""
    package = module.partition(".")[0]
    if package == "triton" or module.startswith("rocmlab.worker.triton"):
        return "triton"
    if module == "rocmlab.worker.recorder.extensions":  # it has wrapped a compiled module's function
        return "extension"
    if package in ("importlib", "_frozen_importlib", "warnings", "_py_warnings"):
        return "once"  # what it does, it does the first time only
    if package in ("torch", "rocmlab", "numpy"):
        return "torch"
    is_standard = path.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in path
    return "standard" if is_standard or module in sys.builtin_module_names else "own"


class Conduct:
    """What an operator was seen to do during one call.

    In a repeat, `is_foreign` tells the tensors that are not the repeat's own, and Refused is raised before
    any harm.
    """

    def __init__(self, is_foreign: Callable[[Any], bool] | None = None) -> None:
        self.is_foreign = is_foreign
        self.obstacle = ""  # why it must not be repeated
        self.kinds: set[str] = set()  # of the code that ran: own, triton, extension
        self._states: dict[FrameType, list[Any]] = {}
        self._seen: set[Any] = set()
        self._passed_over: FrameType | None = None  # nothing counts until this has returned

    @property
    def has_compiled_kernel(self) -> bool:
        """Whether some of its work was done by a compiled kernel that is not ATen's or Triton's."""
        return "extension" in self.kinds or "own" not in self.kinds

    def _object(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
        if self.is_foreign:
            raise Refused(reason)

    def _launch(self, kind: str, arguments: Any) -> None:
        """Note a kernel outside ATen, which may write to any of its arguments."""
        self.kinds.add(kind)
        tensors = tensors_in(torch.utils._pytree.tree_leaves(arguments))
        if self.is_foreign and any(map(self.is_foreign, tensors)):
            self._object(STATEFUL)

    def _enter(self, frame: FrameType, kind: str) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if kind in ("triton", "extension", "once"):
            self._passed_over = frame
            if kind != "once":
                self._launch(kind, [frame.f_locals.get("args"), frame.f_locals.get("kwargs")])
        elif kind == "own" and code not in self._seen and code.co_name != "__init__":
            self._seen.add(code)
            self.kinds.add(kind)
            self._states[frame] = _state_of(frame)
        elif module == "torch._ops" and code.co_name == "__call__":
            if not str(frame.f_locals.get("self")).startswith(("aten.", "prim")):
                self.kinds.add("extension")
        elif module == "torch.serialization" and code.co_name == "save":
            self._object(SIDE_EFFECT)

    def _call_builtin(self, function: Any, kind: str) -> None:
        name, module = getattr(function, "__name__", ""), str(getattr(function, "__module__", None) or "")
        if _OUTPUT_FUNCTION.fullmatch(name) or (module in ("posix", "nt") and name in _FILE_FUNCTIONS):
            self._object(SIDE_EFFECT)
        elif kind == "own" and name == "data_ptr":
            self._object(ADDRESSES)
        elif kind == "own" and module in sys.modules:
            path = str(getattr(sys.modules[module], "__file__", ""))
            if _kind_of_code(module, path) == "own":
                self.kinds.add("extension")

    def _profile(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._passed_over:
            if event == "return" and frame is self._passed_over:
                self._passed_over = None
            return
        try:
            kind = _kind_of_code(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)
            if event == "call":
                self._enter(frame, kind)
            elif event == "c_call" and kind != "torch":
                self._call_builtin(argument, kind)
            elif event == "return" and frame in self._states and self._states.pop(frame) != _state_of(frame):
                self._object(STATEFUL)
        except Exception:  # an object of the program's cannot be read
            self._object(STATEFUL)

    @contextmanager
    def observed(self, device: Any) -> Iterator[None]:
        """Watch the call that the block makes. Raise Unjudged, before the block, if that cannot be done."""
        if sys.getprofile():
            raise Unjudged("a profiler is running, so it could not be seen whether it has side effects")
        states = _random_states(device)
        sys.setprofile(self._profile)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._states.clear()
            self._passed_over = None
        if _random_states(device)[: len(states)] != states:  # the call may have imported numpy's
            self.obstacle = RANDOM
