"""Cutting a call of a recurrent layer's kernel down to some of its sequences."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from rocmlab.ops.aten.real_call import RealCall
from rocmlab.ops.aten.traits import tensors_in
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import TOO_LARGE, Named, SliceChoice, spaced_slices

WORK = 1 << 14  # multiplications, for each element that a piece may have
MOST_FOR_ONE = 1 << 33  # multiplications for one sequence
# The weights' gradients need every sequence. They get this many multiplications, once for each set of shapes.
MOST_FOR_WEIGHTS = 1 << 35
_SEQUENCES = ("input", "output", "grad_output")
_STATES = ("hx", "cx", "grad_hy", "grad_cy", "hx_", "cx_", "cx_tmp", "hy_", "cy_")
_SCRATCH = ("weight_buf", "reserve", "workspace", "dropout_state")  # no reference reads these
_judged_weights: set[tuple[Any, ...]] = set()


def _first_layer(real: RealCall, arguments: Named) -> tuple[Named, list[Any]]:
    """Return the arguments and the last states of the first layer, the only one that dropout spares."""
    if "grad_output" in arguments:
        raise Unjudged("it has dropout between its layers, whose random numbers the library keeps to itself")
    directions = 1 + arguments["bidirectional"]
    first = {name: arguments[name][:directions] for name in ("hx", "cx") if arguments[name] is not None}
    first.update(weight=arguments["weight"][: directions * arguments["weight_stride0"]], num_layers=1)
    return {**arguments, **first}, [None, *(state[:directions] for state in real.output[1:3])]


def _some_sequences(arguments: Named, output: list[Any], kept: Any) -> tuple[Named, list[Any]]:
    """Return the arguments and the results for the sequences with these numbers."""
    sizes, cut = arguments["batch_sizes"], dict(arguments)
    is_onednn = "hx_" in arguments  # its input has been made time-major, whatever its flag says
    dim, rows = 0 if arguments["batch_first"] and not is_onednn else 1, kept
    if sizes:  # packed: each step has a row for each of the sequences that are still going on
        steps = [start + kept[kept < size] for start, size in zip(accumulate([0, *sizes]), sizes)]
        dim, rows, cut["batch_sizes"] = 0, torch.cat(steps), [len(step) for step in steps if len(step)]

    def pick(tensor: Any, is_state: bool) -> Any:
        if tensor is None or not tensor.numel():
            return None
        return tensor.index_select(-2 if is_state else dim, (kept if is_state else rows).to(tensor.device))

    cut.update({name: pick(cut[name], name in _STATES) for name in (*_SEQUENCES, *_STATES) if name in cut})
    if is_onednn and "grad_output" in arguments:
        return cut, [pick(output[0], False), *[None] * 4, *(pick(state, True) for state in output[5:])]
    if "output_mask" in cut:
        cut["output_mask"] = [*cut["output_mask"][:3], False]
    return cut, [pick(output[0], False), *(pick(state, True) for state in output[1:3])]


def _most_work(arguments: Named, weights: list[Any], work: int, choice: SliceChoice) -> int:
    """Return how many multiplications a call's part may have."""
    shapes = tuple((weight.shape, weight.dtype) for weight in weights)
    is_due = choice.thorough and "grad_output" in arguments and shapes not in _judged_weights
    if is_due and WORK * choice.most < work <= MOST_FOR_WEIGHTS:
        _judged_weights.add(shapes)
        return work
    return WORK * choice.most


def rnn_parts(real: RealCall, choice: SliceChoice) -> Iterator[RealCall]:
    """Yield the call without its scratch: whole, or with evenly spaced sequences."""
    arguments: Named = {name: None if name in _SCRATCH else value for name, value in real.before.items()}
    output, is_whole = list(real.output), True
    if arguments.get("dropout") and arguments["train"] and arguments["num_layers"] > 1:
        (arguments, output), is_whole = _first_layer(real, arguments), False
    if "dropout" in arguments:
        arguments["dropout"] = 0.0
    weights = tensors_in(value for name, value in arguments.items() if name.startswith("weight"))
    x, batch = arguments["input"], arguments["hx" if "hx" in arguments else "hx_"].shape[-2]
    work = x.numel() // x.shape[-1] * sum(weight.numel() for weight in weights)
    if work > MOST_FOR_ONE * batch:
        raise Unjudged(TOO_LARGE)
    most = _most_work(arguments, weights, work, choice)
    if work > most and batch > 1:
        first = choice.through(output[-1 if "hy_" in arguments else 1])  # a last state, or its gradient
        (cut,) = spaced_slices([batch], first[-2:-1], lambda kept: work * kept <= most * batch)
        (arguments, output), is_whole = _some_sequences(arguments, output, torch.arange(batch)[cut]), False
    yield RealCall(real.traits, arguments, arguments, output, is_whole)
