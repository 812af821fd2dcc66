"""What a call depends on besides its arguments, such as autocast and the random state, and restoring it."""

from __future__ import annotations

import contextvars
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rocmlab.ops.core.lazy import torch


class RandomState:
    """The state of torch's generators at one time: of the CPU's, the current GPU's, and one `generator`."""

    def __init__(self, generator: Any = None) -> None:
        generators = [torch.default_generator, *filter(None, [generator])]
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self._states = [(generator, generator.get_state()) for generator in generators]

    def has_moved_on(self) -> bool:
        """Return whether a number has been drawn since."""
        return not all(torch.equal(generator.get_state(), state) for generator, state in self._states)

    @contextmanager
    def wound_back(self) -> Iterator[None]:
        """Draw the same numbers again in the block, and afterwards go on from the present state."""
        present = [(generator, generator.get_state()) for generator, _ in self._states]
        try:
            for generator, state in self._states:
                generator.set_state(state)
            yield
        finally:
            for generator, state in present:
                generator.set_state(state)


def _autocast_settings() -> dict[str, tuple[bool, Any]]:
    """Return whether autocast is on for each kind of device, and its dtype."""
    core: Any = torch
    if hasattr(core, "get_autocast_dtype"):
        kinds = ("cpu", "cuda") if core.cuda.is_initialized() else ("cpu",)
        return {kind: (core.is_autocast_enabled(kind), core.get_autocast_dtype(kind)) for kind in kinds}
    return {"cpu": (core.is_autocast_cpu_enabled(), core.get_autocast_cpu_dtype())}


def saves_through_hooks() -> bool:
    """Return whether tensors for the backward pass go through hooks now, as they do inside a checkpoint."""
    return bool(getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", bool)(False))


class Conditions:
    """The modes and the random state of this thread at one time."""

    def __init__(self) -> None:
        self.grad, self.inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self.autocast, self.context = _autocast_settings(), contextvars.copy_context()
        self.function_modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        self.torch_random, self.python_random = RandomState(), random.getstate()

    @contextmanager
    def restored(self, innermost_mode: Any = None) -> Iterator[None]:
        """Bring them back for the block, in any thread. `innermost_mode` sees each function last."""
        core: Any = torch._C
        with ExitStack() as stack:
            stack.enter_context(self.torch_random.wound_back())
            stack.callback(random.setstate, random.getstate())
            random.setstate(self.python_random)
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, (is_on, dtype) in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, is_on, cache_enabled=False))
            if saves_through_hooks():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t))
            while core._len_torch_function_stack():
                stack.callback(core._push_on_torch_function_stack, core._pop_torch_function_stack())
            for mode in filter(None, (innermost_mode, *self.function_modes)):
                core._push_on_torch_function_stack(mode)
                stack.callback(core._pop_torch_function_stack)
            yield
