"""Choose the smallest script that shows a fault: with made-up values if it can, else with the real ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rocmlab.model.narrowing import CompiledScript
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.region_call import RegionCall
from rocmlab.worker.narrowing.pieces import FUNCTION, GraphPiece, executed, tensors_of
from rocmlab.worker.narrowing.script import ScriptWriter
from rocmlab.worker.narrowing.trials import Compilations
from rocmlab.worker.narrowing.values import ValueWriter

SMALL_SIZE, MANY_ELEMENTS, MOST_RESIZES = 32, 1 << 14, 3
MOST_SHARED = 40  # operations; a script with more of them tells much of the user's model
CLEAR_DIFFERENCE = 0.05  # between compiled and eager, on made-up values that the judge has not seen


def _resized(piece: GraphPiece, trials: Compilations, options: Mapping[str, Any]) -> GraphPiece:
    """Return a wrong piece with smaller tensors. One with indices stays, since they could overrun."""
    values = [*piece.inputs, *(node.meta.get("example_value") for node in piece.nodes)]
    if any(not (tensor.is_floating_point() or tensor.dtype == torch.bool) for tensor in tensors_of(values)):
        return piece
    sizes = {size for tensor in tensors_of(piece.inputs) for size in tensor.shape if size > SMALL_SIZE}
    for size in sorted(sizes, reverse=True)[:MOST_RESIZES]:
        if sum(tensor.numel() for tensor in tensors_of(piece.inputs)) > MANY_ELEMENTS:
            smaller = trials.wrong_piece(functools.partial(piece.resized, size, SMALL_SIZE), options)
            piece = smaller.piece if smaller and smaller.piece else piece
    return piece


def _with_made_up_values(piece: GraphPiece) -> GraphPiece:
    """Return a piece with the very inputs that its script would make up."""
    write = ValueWriter(real=False)
    listed = write.arguments(piece.inputs, {})
    lines = ("import torch", "torch.manual_seed(0)", *write.statements, f"inputs = [{listed}]")
    return replace(piece, inputs=executed("\n".join(lines))["inputs"], read_only=frozenset())


def script_of_piece(
    writer: ScriptWriter, piece: GraphPiece, trials: Compilations, options: Mapping[str, Any]
) -> CompiledScript | None:
    """Return a script of a piece that is wrong with these `options`, or None. It may raise Unwritable."""
    piece = _resized(piece, trials, options)
    for real in (False, True):
        if real or trials.wrong_piece(functools.partial(_with_made_up_values, piece), options):
            write = ValueWriter(real)
            call = f"compile({FUNCTION})({write.arguments(piece.inputs, {})})"
            if script := writer.tried(writer.draft(write, call, piece.modes, piece.source)):
                return replace(script, is_private=len(piece.nodes) > MOST_SHARED)
    return None


def script_of_function(
    writer: ScriptWriter, function: Any, calls: Sequence[RegionCall], modes: Sequence[str]
) -> CompiledScript | None:
    """Return a script with the program's own function, or None. It may raise Unwritable.

    It makes the `calls` in turn, of which the last is wrong.
    """

    def script(real: bool, least: float) -> CompiledScript | None:
        write, expression = ValueWriter(real), ""
        for call in calls:
            with call.as_before() as (args, kwargs):
                if expression:
                    write.statements.append(f"{expression}  # this call is right")
                    write.write_changes()
                else:
                    write.statements.append(f"compiled = compile({write(function)})")
                expression = f"compiled({write.arguments(args, kwargs)})"
        if write.containers:
            expression = f"[{expression}, repr([{', '.join(write.containers)}])]"
        return writer.tried(writer.draft(write, expression, modes), least)

    if made_up := script(False, CLEAR_DIFFERENCE):
        return made_up
    # A smaller difference could be rounding, unless it is like that of the values which were judged.
    with_real = script(True, 0)
    if with_real and with_real.difference < 2 * CLEAR_DIFFERENCE:
        return script(False, with_real.difference / 2) or with_real
    return with_real
