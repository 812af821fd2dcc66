"""The source lines behind a graph's nodes, and the line at which Dynamo's graph parts from the function."""

from __future__ import annotations

import inspect
import linecache
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dis import findlinestarts
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.region_call import RegionCall
from rocmlab.worker.narrowing.pieces import PIECE_FILE, GraphPiece, tensors_of

Frame = tuple[str, int]  # a file, and a line's number
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_OWN_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"


def is_outside_torch(path: str) -> bool:
    """Return whether a file is the program's or a library's, and neither torch's nor rocmlab's."""
    return not path.startswith((f"{Path(torch.__file__).parent}{os.sep}", _OWN_FOLDER, PIECE_FILE))


def innermost(stack: str) -> Frame | None:
    """Return the innermost frame of a node's stack that is outside torch, or None if there is none."""
    frames = ((path, int(number)) for path, number in reversed(_FRAME.findall(stack)))
    return next((frame for frame in frames if is_outside_torch(frame[0])), None)


def frames_of(nodes: Iterable[Any]) -> list[Frame]:
    """Return the lines that these nodes come from, each once."""
    frames = (innermost(node.meta.get("stack_trace") or "") for node in nodes)
    return list(dict.fromkeys(filter(None, frames)))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and that of all the functions and classes in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@cache
def _functions_by_line(path: str) -> dict[int, str]:
    names: dict[int, str] = {}
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for code in codes_in(compile("".join(linecache.getlines(path)), path, "exec", dont_inherit=True)):
            if code.co_flags & inspect.CO_OPTIMIZED and not code.co_name.endswith(("comp>", "expr>")):
                name = getattr(code, "co_qualname", code.co_name)
                names.update((number, name) for _, number in findlinestarts(code) if number)
    return names


def function_at(frame: Frame) -> str:
    """Return the qualified name of the function that holds a line, or nothing if that is not known."""
    return _functions_by_line(frame[0]).get(frame[1], "")


def _fingerprints(value: Any) -> list[Any]:
    """Return what tells the tensors of a value from others. The same kernels give the very same one."""
    prints = []
    for tensor in tensors_of(value):
        with suppress(Exception), torch.no_grad():  # such as a tensor inside vmap
            numbers = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            numbers = numbers.detach().cpu().double().flatten()
            weighted = numbers.nan_to_num(0.5, 3, -3) * torch.linspace(
                1, 2, len(numbers), dtype=torch.float64
            )
            prints.append((tuple(tensor.shape), tensor.dtype, float(weighted.sum())))
    return prints


def _eager_results(call: Callable[[], Any]) -> list[tuple[Any, Frame]]:
    """Make a call, and return the fingerprint of each tensor that it computes, with its line."""
    results: list[tuple[Any, Frame]] = []

    class _ResultFollower(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            value, frame = function(*args, **(kwargs or {})), sys._getframe(1)
            while frame.f_back and not is_outside_torch(frame.f_code.co_filename):
                if frame.f_code.co_filename.startswith(_OWN_FOLDER):
                    return value
                frame = frame.f_back
            results.extend(
                (mark, (frame.f_code.co_filename, frame.f_lineno)) for mark in _fingerprints(value)
            )
            return value

    with _ResultFollower():
        call()
    return results


def where_graph_parts(call: RegionCall, graph: GraphPiece) -> list[Frame]:
    """Return the first line at which a call's graph computes something that the uncompiled call does not.

    If there is none, return the first whose result the graph lacks. The first line that it has skipped
    altogether is returned too.
    """
    with call.as_before() as (args, kwargs):
        eager = _eager_results(lambda: call.function(*args, **kwargs))
    traced: list[tuple[Any, Any]] = []
    with call.conditions.torch_random.wound_back():
        graph.run_eagerly(
            lambda node, values: None,
            lambda node, value: traced.extend((mark, node) for mark in _fingerprints(value)),
        )
    in_eager, in_graph = {mark for mark, _ in eager}, {mark for mark, _ in traced}
    extra = frames_of(node for mark, node in traced if node.op.startswith("call") and mark not in in_eager)
    missing = [frame for mark, frame in eager if mark not in in_graph]
    in_nodes = frames_of(graph.nodes)
    skipped = [frame for frame in missing if frame not in in_nodes]
    return list(dict.fromkeys((*skipped[:1], *(extra[:1] or missing[:1]))))
