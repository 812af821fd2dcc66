"""The text of `repro.py` for a wrong compiled call. It compares that with eager, with torch alone."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from rocmlab.model.narrowing import SHOWS_FAULT, TENSORS_BESIDE, CompiledScript
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.source import indented, literal, printed
from rocmlab.ops.core.tensor_files import SUFFIX, read_safetensors, write_safetensors
from rocmlab.worker.narrowing.pieces import executed
from rocmlab.worker.narrowing.values import Unwritable, ValueWriter
from rocmlab.worker.recorder.judging import MOST_SAVED

MARGIN = 4  # the fault's difference is this many times the tolerance, which is above the control's
MOST_TOLERANCE = 0.1
NO_CACHE = "torch._inductor.config.fx_graph_cache = False  # compile it anew"
EMPTY_CACHE = "torch.compiler.config.cache_key_tag = str(torch.seed())  # use no other run's code"
_RANDOM = re.compile(r"dropout|rand|bernoulli|multinomial|normal_?\(|uniform_", re.IGNORECASE)
_HEAD = '"""torch.compile gives a wrong result. This script exits with 1 while that is so."""'
_EAGER = "lambda function: function"
_FORWARD = """\
def results(compile):
    torch._dynamo.reset()
    return torch.utils._pytree.tree_leaves(run(compile))"""
_SHARING = """\
def results(compile):
    torch._dynamo.reset()
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(run(compile)) if torch.is_tensor(leaf)]
    places = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    # Which of the outputs and the inputs share their memory, and which need a gradient.
    return [(places.index(place), tensor.requires_grad) for place, tensor in zip(places, tensors)]"""
_BACKWARD = """\
def results(compile):
    torch._dynamo.reset()
    outputs, inputs = map(torch.utils._pytree.tree_leaves, run(compile))
    ends = [output for output in outputs if getattr(output, "requires_grad", False)]
    torch.manual_seed(1)
    torch.autograd.backward(ends, [torch.randn(end.shape).to(end) for end in ends])
    return outputs + [tensor.grad for tensor in inputs]"""


def difference(got: Any, eager: Any) -> float:
    """Return how far a result is from the eager one, relative to its size."""
    if not (isinstance(got, torch.Tensor) and isinstance(eager, torch.Tensor)):
        return 0.0 if repr(got) == repr(eager) else torch.inf
    if got.shape != eager.shape or got.dtype != eager.dtype:
        return torch.inf
    if not (got.is_floating_point() or got.is_complex()) or not got.numel():
        return 0.0 if torch.equal(got, eager) else torch.inf
    got, eager = (tensor.detach().cpu().to(torch.complex128) for tensor in (got, eager))
    size = eager.abs().nan_to_num(0, 0)
    error = ((got - eager).abs() / (size + size.mean())).nan_to_num(torch.inf, torch.inf)
    return float(error.masked_fill((got == eager) | (got.isnan() & eager.isnan()), 0).max())


def changed_settings() -> list[str]:
    """Return a line for each plain setting of the compiler that the program has changed."""
    lines = []
    for module in ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config"):
        config = import_module(module)
        for name, entry in config._config.items():
            value = getattr(config, name) if getattr(entry, "alias", None) is None else entry.default
            is_plain = isinstance(value, (bool, int, float)) or (
                isinstance(value, str) and value.isidentifier()
            )
            if is_plain and value != entry.default and not name.startswith(("_", "compile_threads")):
                lines.append(f"{module}.{name} = {literal(value)}")
    if torch.get_default_dtype() != torch.float32:
        lines.append(f"torch.set_default_dtype({torch.get_default_dtype()})")
    return lines


@dataclass(frozen=True)
class ScriptWriter:
    """Writes scripts that compile a call as `options` say, and as `control` does, which is right."""

    options: Mapping[str, Any]  # of torch.compile
    control: str  # a backend; with none, the eager call is made twice
    settings: Sequence[str]  # lines
    backward: bool
    folder: str  # for the real tensors
    compares_numbers: bool = True  # or else how the tensors hang together

    @property
    def _results_function(self) -> str:
        if not self.compares_numbers:
            return _SHARING
        return _BACKWARD if self.backward else _FORWARD

    def _comparison(self) -> str:
        if not all(isinstance(value, (str, bool, dict)) for value in self.options.values()):
            raise Unwritable("it is compiled by a backend of the program's own")
        control = {name: value for name, value in self.options.items() if name == "dynamic"}
        compilers = {
            "control": _compiler({"backend": self.control, **control}) if self.control else _EAGER,
            "compiled": _compiler(self.options),
        }
        lines = (f"{name} = results({text})" for name, text in {"eager": _EAGER, **compilers}.items())
        worst = (f"{name}_error = max(map(difference, {name}, eager))" for name in compilers)
        return "\n".join((*lines, *worst))

    def _verdict(self, tolerance: float) -> str:
        control = self.control or "a second eager run"
        figures = f"{{control_error:.2g}} for {control}, {{compiled_error:.2g}} for compiled"
        return "\n".join(
            (
                f'print(f"Difference from eager: {figures}")',
                f"if control_error <= {tolerance:.1g} < compiled_error:",
                f"    sys.exit({SHOWS_FAULT!a})",
            )
        )

    def draft(self, write: ValueWriter, call: str, modes: Sequence[str], source: str = "") -> CompiledScript:
        """Return a script without its verdict, or raise Unwritable.

        `call` is an expression of what `write` has written, and of `compile`. `source` has more definitions.
        """
        body = [*write.statements, f"return {call}, [{', '.join(write.tensors)}]"]
        if modes:
            body = [f"with {', '.join(modes)}:", *indented(body)]
        run = "\n".join(("def run(compile):", *indented(["torch.manual_seed(0)", *body])))
        definitions = [*write.definitions.values(), *filter(None, [source])]
        settings = list(self.settings)
        if _RANDOM.search("".join(definitions)):
            settings.append("torch._inductor.config.fallback_random = True  # eager's random numbers")
        imports, reading, path = ["sys"], [], ""
        if write.saved:
            if sum(tensor.nbytes for tensor in write.saved.values()) > MOST_SAVED:
                raise Unwritable("its tensors are too large to be saved")
            path = str(Path(self.folder, f"compiled-{time.time_ns()}{SUFFIX}"))
            write_safetensors(Path(path), write.saved)
            imports = ["json", "math", "pathlib", "sys"]
            reading = [*printed(read_safetensors), f"saved = read_safetensors({_beside(TENSORS_BESIDE)})"]
        head = "\n".join((_HEAD, *(f"import {name}" for name in imports), "", "import torch"))
        if any(line.startswith("torch._functorch") for line in settings):
            head += "\nimport torch._functorch.config"
        blocks = [
            f"{head}\n\n" + "\n".join(settings),
            *definitions,
            run,
            self._results_function,
        ]
        text = "\n\n\n".join((*blocks, *printed(difference), *reading, self._comparison()))
        return CompiledScript(text, path, is_private=not source)

    def tried(self, draft: CompiledScript, least: float = 0.0) -> CompiledScript | None:
        """Run a draft here. Return it with its verdict, if it differs from eager by more than `least`."""
        try:
            measured = executed(draft.text.replace(_beside(TENSORS_BESIDE), literal(draft.tensors)))
        except Exception:
            return None
        tolerance = min(measured["compiled_error"] / MARGIN, MOST_TOLERANCE)
        if measured["compiled_error"] <= least or not measured["control_error"] * MARGIN < tolerance:
            return None
        text = f"{draft.text}\n{self._verdict(tolerance)}\n"
        return replace(draft, text=text, difference=measured["compiled_error"])


def _compiler(options: Mapping[str, Any]) -> str:
    keywords = "".join(f", {name}={value!a}" for name, value in options.items())
    return f"lambda function: torch.compile(function{keywords})"


def _beside(name: str) -> str:
    return f"pathlib.Path(__file__).with_name({name!a})"
