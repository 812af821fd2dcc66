"""Dynamo's graph of a wrong call as a `GraphPiece`, with the inputs that it had."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.conditions import RandomState
from rocmlab.worker.compiled.kept_inputs import StandIns
from rocmlab.worker.compiled.region_call import RegionCall
from rocmlab.worker.compiled.regions import Graph
from rocmlab.worker.narrowing.pieces import GraphPiece, copy_of, modes_in_force, name_of


def keep_traced_graphs(module: Any) -> None:
    """Keep a copy of each graph as Dynamo has traced it, since a backend changes the one that it is given.

    `module` is Dynamo's `output_graph`.
    """
    call_backend = module.OutputGraph.call_user_compiler

    @functools.wraps(call_backend)
    def keep_graph(output: Any, root: Any, *args: Any, **kwargs: Any) -> Any:
        graph = copy_of(root.graph)
        for node in graph.find_nodes(op="placeholder"):
            node.meta["is_python_number"] = getattr(
                node.meta.pop("grapharg", None), "pass_arg_as_tensor", False
            )
        compiled = call_backend(output, root, *args, **kwargs)
        vars(root)["traced_graph"] = graph
        return compiled

    module.OutputGraph.call_user_compiler = keep_graph


def _has_symbols(node: Any) -> bool:
    value = node.meta.get("example_value")
    sizes = value.shape if isinstance(value, torch.Tensor) and not value.is_nested else [value]
    return any(isinstance(size, (torch.SymInt, torch.SymFloat)) for size in sizes)


def whole_graph(graph: Graph, call: RegionCall, args: Sequence[Any]) -> GraphPiece:
    """Return a graph just as it was traced. `args` are what it was given in that call."""
    traced, inputs = graph.module.traced_graph, StandIns(call.inputs).in_place_of(list(args))
    with call.conditions.restored():
        modes = modes_in_force()
    storages = {at: arg.untyped_storage() for at, arg in enumerate(inputs) if isinstance(arg, torch.Tensor)}
    written = {storages[at] for at in graph.written}
    is_dynamic = any(map(_has_symbols, traced.find_nodes(op="placeholder")))
    return GraphPiece(traced, graph.module, inputs, modes, is_dynamic, frozenset(storages.values()) - written)


def _unwraps_number(node: Any) -> bool:
    """Return whether a node reads a Python float, which Dynamo passes to its graph as a tensor."""
    return name_of(node) == "item" and bool(node.args[0].meta.get("is_python_number"))


def _drawing_nodes(piece: GraphPiece) -> set[Any]:
    """Return the nodes that draw random numbers."""
    before, drawing = list[RandomState](), set()

    def note_draw(node: Any, value: Any) -> None:
        if before.pop().has_moved_on():
            drawing.add(node)

    piece.run_eagerly(lambda node, values: before.append(RandomState()), note_draw)
    return drawing


def pieces_to_cut(whole: GraphPiece) -> Iterator[GraphPiece]:
    """Yield a whole graph as a piece that Dynamo can trace again, with none of the program's names.

    If it draws random numbers, it comes first with those as inputs, since that can always be judged.
    """
    units = [unit for unit in whole.units if not _unwraps_number(unit[0])]
    if drawing := _drawing_nodes(whole):
        yield whole.keeping([unit for unit in units if drawing.isdisjoint(unit)])
    yield whole.keeping(units)
