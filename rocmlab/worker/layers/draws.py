"""Random numbers that are the same on every device and in every dtype: the CPU draws them, in float32."""

from __future__ import annotations

from typing import Any

from rocmlab.ops.aten.plain_draws import plain_draw
from rocmlab.ops.aten.real_call import map_tensors
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named
from rocmlab.worker.recorder.mode import Handler


def _is_narrow(dtype: Any) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def _where_and_in_what(traits: Traits, arguments: Named) -> tuple[Any, Any]:
    """Return the device of a draw, and the dtype of its floating numbers."""
    tensors = tensors_in(arguments.values())
    device = torch.device(arguments.get("device") or (tensors[0].device if tensors else "cpu"))
    return device, arguments.get("dtype") or (tensors[0].dtype if tensors else torch.get_default_dtype())


def is_own_draw(traits: Traits, arguments: Named) -> bool:
    """Return whether a draw gives numbers that another device, dtype or build would not give."""
    device, dtype = _where_and_in_what(traits, arguments)
    return device.type != "meta" and (
        device.type != "cpu" or _is_narrow(dtype) or bool(plain_draw(traits, arguments))
    )


class SharedDraws:
    """Makes a program's draws on the CPU in float32, and hands them over where and as they were asked for."""

    def __init__(self) -> None:
        self._states: dict[tuple[int, int], Any] = {}  # of a CPU's generator, by a GPU's seed and offset

    def draw(self, handle: Handler, traits: Traits, arguments: Named) -> Any:
        """Return a call's output. `handle` makes the call that takes its place."""
        device, dtype = _where_and_in_what(traits, arguments)

        def to_cpu(tensor: Any) -> Any:
            wide = torch.float32 if _is_narrow(tensor.dtype) else tensor.dtype
            return tensor.to("cpu", wide).contiguous()

        def back(tensor: Any) -> Any:
            return tensor.to(device, dtype if _is_narrow(dtype) and tensor.is_floating_point() else None)

        on_cpu = {name: map_tensors(value, to_cpu) for name, value in arguments.items()}
        if "device" in traits.names:
            on_cpu["device"] = torch.device("cpu")
        if "dtype" in traits.names and _is_narrow(dtype):
            on_cpu["dtype"] = torch.float32
        generator = arguments.get("generator")
        is_gpus = generator is not None and generator.device.type != "cpu"
        if is_gpus:
            on_cpu["generator"] = self._stand_in(generator)
        if plain := plain_draw(traits, arguments):
            output = plain({**traits.defaults, **on_cpu})
            if traits.writes:
                on_cpu["self"] = output
        else:
            call = traits.as_arguments(on_cpu)
            output = handle(traits, call.positional, dict(call.keywords))
        if is_gpus:
            self._advance(generator, on_cpu["generator"])
        written = [name for name in traits.writes if name in arguments]
        for name in written:
            if name in traits.outs:
                arguments[name].resize_(on_cpu[name].shape)
            arguments[name].copy_(on_cpu[name])
        is_returned = [name for name in written if on_cpu[name] is output]
        return arguments[is_returned[0]] if is_returned else map_tensors(output, back)

    def _stand_in(self, generator: Any) -> Any:
        """Return a CPU's generator that has had the same seed and the same draws as a GPU's."""
        stand_in = torch.Generator().manual_seed(generator.initial_seed())
        if (state := self._states.pop((generator.initial_seed(), generator.get_offset()), None)) is not None:
            stand_in.set_state(state)
        return stand_in

    def _advance(self, generator: Any, stand_in: Any) -> None:
        generator.set_offset(generator.get_offset() + 4)  # seeding it anew sets that back to 0
        self._states[generator.initial_seed(), generator.get_offset()] = stand_in.get_state()
