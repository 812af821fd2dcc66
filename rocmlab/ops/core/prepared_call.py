"""A call that is ready to run in a worker: its tensors are built, and its lines are compiled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from types import CodeType
from typing import Any

from rocmlab.model.call import Call, Setting
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops.core import lines, tensor_files
from rocmlab.ops.core.budget import spacing
from rocmlab.ops.core.lazy import real_torch, torch

Tensors = dict[str, Any]  # by name: inputs, or results


class CallFailed(Exception):
    """The carrier of an exception from a further call that a judge makes. It is torch's, not the judge's."""


@lru_cache(256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<the case>", "exec")


class PreparedCall:
    """A call with its tensors on a device, and the notes and details that running and judging it add."""

    timed = True
    in_backward = False  # a program made the call during a backward pass
    tf32 = False  # the program lets the kernel cut its float32 factors to TF32
    is_part = False  # it was cut from a larger call, and may lack some of that call's results
    unread: Sequence[str] = ()  # the inputs whose numbers play no part, and may be garbage

    def __init__(
        self, case: Case, call: Call, device: torch.device, cleanup: ExitStack, tensors: Tensors | None = None
    ) -> None:
        """Build the inputs, or take `tensors` in their place.

        `cleanup` gets the callbacks that put torch's settings back when the case ends.
        """
        self.case, self.call, self.device, self.cleanup = case, call, device, cleanup
        self.backend = "native"  # set before the call, so that it is known when the call raises
        self.notes: list[str] = []
        self.details: dict[str, Any] = {}
        truth, needed = lines.truth_function(call)
        self._names: dict[str, Any] = {helper.__name__: helper for helper in (*call.helpers, *needed)}
        self._names.update(torch=real_torch(), device=device)
        try:
            self.function, self.truth = self.evaluate(lines.tested_function(call)), self.evaluate(truth)
            self.evaluate(call.function)
        except AttributeError:
            raise LabError(
                f"torch {torch.__version__} has no {call.function.removeprefix('torch.')}"
            ) from None
        if tensors is None:
            tensors = {**self._names, "saved": tensor_files.load_tensors(call) if call.saved else {}}
            exec(_compiled("\n".join(lines.inputs(call))), tensors)
        self.tensors: Tensors = {name: tensors[name] for name in call.used}
        self._before = {name: self.tensors[name].detach().to("cpu", copy=True) for name in call.written}
        defined = dict(self._names)
        exec(_compiled("\n".join(lines.run_definition(call))), defined)
        self._run = defined["run"]
        self._result_names = call.results
        self._has_settings = False

    def evaluate(self, expression: str) -> Any:
        """Return the value of an expression, which may use `torch`, `device` and the call's helpers."""
        return eval(expression, self._names)

    def arguments(self, tensors: Tensors | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the keyword arguments, as the function gets them."""
        names = {**self._names, **(tensors or self.tensors), "both": lambda *args, **kwargs: (args, kwargs)}
        both: tuple[tuple[Any, ...], dict[str, Any]] = eval(f"both({lines.argument_list(self.call)})", names)
        return both

    def _apply(self, settings: Iterable[Setting]) -> None:
        """Change these of torch's settings until the case ends."""
        for setting in settings:
            try:
                before = self.evaluate(setting.read)
            except AttributeError:
                if setting.value is False:  # what this torch lacks is off already
                    continue
                raise LabError(f"torch {torch.__version__} has no {setting.read}") from None
            write = _compiled(lines.assignment(setting, "value"))
            # The undoing is arranged first, because torch may store a choice before it refuses it.
            self.cleanup.callback(exec, write, {**self._names, "value": before})
            exec(write, {**self._names, "value": setting.value})

    def input_before(self, name: str) -> torch.Tensor:
        """Return an input as it was before the call."""
        tensor: torch.Tensor = (self._before if name in self._before else self.tensors)[name]
        return tensor.detach()

    def reset(self) -> None:
        """Before the first call, apply its settings. Before a later one, undo what the last one wrote."""
        if not self._has_settings:
            self._has_settings = True
            self._apply(lines.settings_for(self.call, self.device.type != "cpu"))
            return
        for name, before in self._before.items():
            tensor = self.tensors[name].detach()
            if tensor.shape == before.shape and 0 not in tensor.stride():
                tensor.copy_(before)

    def _results(self, function: Any, tensors: Mapping[str, Any]) -> Tensors:
        """Call `function` and its backward pass on these tensors, and return what is judged, by name."""
        named = self._run(function, **tensors)
        names = self._result_names
        if not self.call.outputs:
            names = (*(name for name in named if name.startswith("output_")), *names)
        return {name: named[name] for name in names}

    def results_of(self, output: Any, tensors: Mapping[str, Any]) -> Tensors:
        """Return the results of a call that was made already. `tensors` are as it left them."""
        return self._results(lambda *args, **kwargs: output, tensors)

    def run(self) -> Tensors:
        """Call the operator as users do. This is what is timed."""
        try:
            return self._results(self.function, self.tensors)
        except RuntimeError as error:
            if "Mismatch in shape: grad_output" not in str(error):
                raise
        # An output of the wrong shape keeps the backward pass from starting, and is the judge's to name.
        args, kwargs = self.arguments()
        leaves = torch.utils._pytree.tree_leaves(self.function(*args, **kwargs))
        return dict(zip(self.call.outputs or (f"output_{at}" for at in range(len(leaves))), leaves))

    def reference(self, copies: Tensors, truth: Any = None) -> Tensors:
        """Return the true results for float64 copies of the tensors, or of parts of them.

        It changes none of the copies. `truth` replaces the function that computes the results.
        """
        inputs = {name: t.clone() if name in self.call.written else t.detach() for name, t in copies.items()}
        for name in self.call.leaves:
            inputs[name].requires_grad_()
        results = self._results(truth or self.truth, inputs)
        return {name: value.detach() if torch.is_tensor(value) else value for name, value in results.items()}

    @property
    def eps(self) -> float:
        """The spacing of the narrowest dtype among the inputs."""
        floating = (t for t in self.tensors.values() if t.is_floating_point() or t.is_complex())
        return max((spacing(t.dtype) for t in floating), default=0.0)
