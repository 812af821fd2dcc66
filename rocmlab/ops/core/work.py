"""A piece of work that is no ATen call, and the judge that every source of such work shares.

The sources are compiled regions, Triton launches, extensions, custom operators and GPU graphs. Their work has
no formula for its rounding, so healthy runs of the same work show how much error rounding explains.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable

from rocmlab.model.call import Site
from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Comparison, Unjudged, first_true_index, malformed_check, rms
from rocmlab.ops.core.lazy import torch

Tensors = dict[str, Any]  # by name
HEALTHY_ERRORS = 4  # a result may be this many times as far off as a healthy run's worst element


@dataclass(frozen=True)
class Reference:
    """What a piece of work should have given."""

    true: Tensors  # the same work in float64, or as near to that as it can be run
    healthy: Sequence[Tensors] = ()  # the same work by other means, with roundings like those of the real one
    whole: bool = True  # False if only a part of the results is here


@dataclass(eq=False)
class Work:
    """One call of a function that may run kernels of its own. As it is, it is watched and cannot be judged.

    A source makes a subclass that has a `reference`. The recorder calls every method but `run` in the
    program's thread, with no dispatch mode on, and lets no error of theirs reach the program.
    """

    kind: str  # one of those in model/work_kinds.py
    label: str  # its name, which is the same in every run
    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    owner: str = ""  # the package that it belongs to, or PROGRAM; empty for PyTorch's own
    site: Site | None = None  # if not the place of the call
    backward: bool = False  # with a `site`: it is the backward pass of the work there
    is_urgent: bool = False  # judge it, even if work with its signature has been judged lately
    notes: list[str] = field(default_factory=list)  # for its result, on how it was judged

    @property
    def read(self) -> list[Any]:
        """The tensors whose numbers it may use."""
        leaves = torch.utils._pytree.tree_leaves((list(self.args), dict(self.kwargs)))
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    @property
    def written(self) -> list[Any]:
        """The tensors that it may overwrite."""
        return self.read

    def signature(self) -> Hashable:
        """Return what makes this work distinct from other work with its label, in any process."""
        return tuple((tuple(t.shape), t.stride(), t.dtype, t.device) for t in self.read)

    def keep_inputs(self) -> None:
        """Copy what `reference` needs and `run` will overwrite. It is called only if a judgement is due."""

    def run(self) -> Any:
        """Do the work as the program has asked, and return its output."""
        return self.function(*self.args, **self.kwargs)

    def results(self, output: Any) -> Tensors:
        """Return the tensors that the work has computed. They are searched for NaN, and judged."""
        leaves = torch.utils._pytree.tree_leaves(output)
        return {f"output_{at}": leaf for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}

    def reference(self) -> Reference:
        """Return what the results should be, or raise Unjudged.

        After a NaN this is also asked of work whose inputs were not kept.
        """
        raise Unjudged("there is nothing to compare it with")

    def checks(self, results: Tensors, reference: Reference) -> list[Check]:
        """Compare the results with the reference."""
        return check_results(results, reference)

    def evidence(self, stem: Path | None) -> dict[str, Any]:
        """Return facts about wrong work for the lab, as JSON. Its files' names may begin with `stem`."""
        return {}


def _check_exactly(name: str, got: Any, true: Any, healthy: list[Any]) -> Check:
    """Check whole numbers or truth values. An element that differs in a healthy run is passed over."""
    wrong = got != true
    for other in healthy:
        wrong &= other == true
    if not wrong.any():
        return Check(name, True)
    at = first_true_index(wrong)
    return Check(name, False, note=f"{got[at].item()} where {true[at].item()} is right", at=at)


def _check_numbers(name: str, got: Any, true: Any, healthy: list[Any]) -> Check:
    """Check floating numbers, allowing a few times the error of the healthy runs."""
    comparison, true = Comparison(name, got.dtype), true.double()
    errors = (float((other.double() - true).abs().nan_to_num(0, 0).max()) for other in healthy)
    allowed = HEALTHY_ERRORS * max(errors, default=0.0) + comparison.limits.eps * rms(true)
    return comparison.add(got.double(), true, allowed).check


def check_results(results: Tensors, reference: Reference) -> list[Check]:
    """Return a check of each result that the reference has."""
    checks = []
    for name, true in reference.true.items():
        got, healthy = results.get(name), [run[name] for run in reference.healthy if name in run]
        dtype = healthy[0].dtype if healthy else getattr(got, "dtype", true.dtype)
        if malformed := malformed_check(name, got, true.shape, dtype):
            checks.append(malformed)
        elif true.numel():
            tensors = [t.detach().to(true.device) for t in (results[name], true, *healthy)]
            got, true, *healthy = (
                torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors
            )
            check = _check_numbers if true.is_floating_point() else _check_exactly
            checks.append(check(name, got, true, healthy))
    return checks
