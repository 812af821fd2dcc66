"""Where in the program a call is made. It is read from the stack, so that no module needs a hook."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from rocmlab.model.call import Site
from rocmlab.ops.core.lazy import torch

_PLUMBING = ("torch", "triton", "rocmlab", "contextlib", "threading", "runpy")
_GENERATED = ("<eval_with_key>", "torch/")  # the file names of code that torch.fx and torch.compile write
_OTHER, _PROGRAM, _MODULE = range(3)
REMEMBERED = 1 << 16  # forward calls, for their backward pass
NEAR = (0, *(sign * by for by in range(1, 9) for sign in (1, -1)))  # a node's number may be off by so much
NOWHERE = Site()


@cache
def short_path(path: str, beside: str = "") -> str:
    """Return a path from the working folder, or else from the folder `beside` or from its package."""
    with suppress(ValueError, OSError):
        path = str(Path(path).relative_to(Path.cwd()))
    if beside and "-packages" not in path and Path(path).is_relative_to(beside):
        path = str(Path(path).relative_to(beside))
    return Path(path).as_posix().rpartition("-packages/")[2]


class Sites:
    """Finds the site of the call that is being made, and remembers it for that call's backward pass."""

    def __init__(self, launcher: str, script: str = "", running_node: Sequence[str] = ()) -> None:
        """Take the frames of the file `launcher` for a workaround's, and name files beside `script` alone.

        `running_node` is as in `RecorderOptions`.
        """
        self._running_node = running_node
        self._launcher, self._beside = launcher, script and str(Path(script).absolute().parent)
        self._module_call = torch.nn.Module._wrapped_call_impl.__code__
        self._kinds: dict[int, int] = {}
        self._codes: list[CodeType] = []  # so that no other takes their `id`
        self._known: dict[tuple[int, int, int, str], tuple[Site, Any]] = {}
        self._paths: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()
        self._prefixes: dict[int, str] = {}
        self._numbers, self._forward = [-1] * REMEMBERED, [NOWHERE] * REMEMBERED
        self._last_number, self._last_backward = -1, NOWHERE
        self._node, self._next_number = torch._C._current_autograd_node, torch._C._autograd._get_sequence_nr
        self._is_grad_enabled = torch.is_grad_enabled

    def _kind(self, frame: FrameType) -> int:
        """Work out and remember whether a frame is a module's call, the program's own, or neither."""
        code = frame.f_code
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_generated = short_path(code.co_filename).startswith(_GENERATED) or "inductor" in code.co_filename
        if code is self._module_call:
            kind = _MODULE
        elif package in _PLUMBING or code.co_filename == self._launcher or is_generated:
            kind = _OTHER
        else:
            kind = _PROGRAM
        self._kinds[id(code)] = kind
        self._codes.append(code)
        return kind

    def _line(self, frame: FrameType) -> str:
        return self._place(frame.f_code.co_filename, frame.f_lineno)

    def _place(self, path: str, number: int) -> str:
        if path.startswith("cell "):  # of a notebook that runs as a program
            return f"{path}, line {number}"
        return f"{'cell' if 'ipykernel_' in path else short_path(path, self._beside)}:{number}"

    def of_function(self, code: CodeType, site: Site) -> Site:
        """Return a site with a function's first line as its line, unless that function is torch's."""
        if short_path(code.co_filename).startswith(_GENERATED):
            return site
        line = self._place(code.co_filename, code.co_firstlineno)
        return site._replace(line=line, own_line=site.own_line if "-packages" in code.co_filename else line)

    def _path(self, root: Any, module: Any) -> str | None:
        """Return a module's path below another, or None if it is not there."""
        with suppress(TypeError):  # a module that is a dataclass has no hash
            if id(module) not in self._paths.get(root, ()):
                self._paths[root] = {id(child): name for name, child in root.named_modules()}
            return self._paths[root].get(id(module))
        return next((name for name, child in root.named_modules() if child is module), None)

    def _prefix(self, model: Any, frames: list[FrameType]) -> str:
        """Return a model's path in a module that holds it and was not called, as in `vae.decode(x)`.

        Reading a frame's variables keeps them alive for longer, so it is done once for each model.
        """
        if id(model) not in self._prefixes:
            methods = (frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
            owners = [frame.f_locals.get("self") for frame in methods]
            owners += frames[0].f_globals.values() if frames else ()
            modules = (owner for owner in owners if issubclass(type(owner), torch.nn.Module))
            self._prefixes[id(model)] = next(
                filter(None, (self._path(owner, model) for owner in modules)), ""
            )
            weakref.finalize(model, self._prefixes.pop, id(model), None)
        return self._prefixes[id(model)]

    def _describe(self) -> Site:
        """Return the present site, from the whole stack."""
        frames: list[FrameType] = []  # the program's, from the inside out
        called, inside = [], 0
        frame: FrameType | None = sys._getframe(1)
        while frame:
            kind = self._kinds.get(id(frame.f_code))
            if kind is None:
                kind = self._kind(frame)
            if kind == _MODULE:
                called.append(frame.f_locals["self"])
                inside = len(frames)
            elif kind == _PROGRAM:
                frames.append(frame)
            frame = frame.f_back
        line = self._line(frames[0]) if frames else ""
        outside_packages = (frame for frame in frames if "-packages" not in frame.f_code.co_filename)
        own_line = next(map(self._line, outside_packages), "")
        if not called:
            return Site(line, own_line)
        model = next(module for module in reversed(called) if self._path(module, called[0]) is not None)
        layers = [path for module in called if (path := self._path(model, module)) is not None]
        path = ".".join(filter(None, (self._prefix(model, frames[inside:][::-1]), layers[0])))
        return Site(line, own_line, path, type(called[0]).__name__, type(model).__name__, tuple(layers))

    def _node_id(self) -> str:
        """Return the id of the application's node that is running, or nothing."""
        module, variable, attribute = self._running_node
        context = getattr(sys.modules.get(module), variable, None)
        return str(getattr(context.get(None), attribute, "")) if context else ""

    def here(self, skipped: int = 2) -> Site:
        """Return the site of the program's innermost frame and module, above `skipped` frames of rocmlab."""
        kinds, code, offset, module = self._kinds, 0, 0, None
        frame: FrameType | None = sys._getframe(skipped)
        while frame and not (code and module is not None):
            kind = kinds.get(id(frame.f_code))
            if kind is None:
                kind = self._kind(frame)
            if kind == _PROGRAM and not code:
                code, offset = id(frame.f_code), frame.f_lasti
            elif kind == _MODULE and module is None:
                module = frame.f_locals["self"]
            frame = frame.f_back
        node = self._node_id() if self._running_node else ""
        known = self._known.get((code, offset, id(module), node))
        if known is None or known[1]() is not module:
            if len(self._known) >= REMEMBERED:
                self._known.clear()
            alive = (lambda: None) if module is None else weakref.ref(module)
            known = self._known[code, offset, id(module), node] = self._describe()._replace(node=node), alive
        return known[0]

    def remember(self, site: Site) -> None:
        """Keep a forward call's site under the number that autograd has just given its node, if any."""
        if (number := self._next_number() - 1) != self._last_number:
            at = number % REMEMBERED
            self._numbers[at], self._forward[at], self._last_number = number, site, number

    def now(self) -> tuple[Site, bool]:
        """Return the present site, and whether this is a backward pass, whose site is its forward call's."""
        node = self._node()
        if node is None or self._is_grad_enabled():
            site = self.here(3)
            if node is None or site.model:  # a checkpoint runs its layers again inside the backward pass
                self.remember(site)
                return site, False
        number = node._sequence_nr()
        for by in NEAR:
            at = (number + by) % REMEMBERED
            if self._numbers[at] == number + by:
                self._last_backward = self._forward[at]
                break
        return self._last_backward, True
