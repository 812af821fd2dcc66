"""A piece of work that is no ATen call, and the judge that every source of such work shares.

The sources are compiled regions, Triton launches, extensions, custom operators and GPU graphs. Their work has
no formula for its rounding, so healthy runs of the same work show how much error rounding explains.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, Callable

from rocmlab.model.call import Site
from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Unjudged, malformed_check
from rocmlab.ops.core.healthy_runs import check_tensor
from rocmlab.ops.core.lazy import torch

Tensors = dict[str, Any]  # by name


@dataclass(frozen=True)
class Reference:
    """What a piece of work should have given."""

    true: Tensors  # the same work in float64, or as near to that as it can be run
    healthy: Sequence[Tensors] = ()  # the same work by other means, with roundings like those of the real one
    whole: bool = True  # False if only a part of the results is here
    # A source that can round at random makes more runs, but only for a result that would fail without them.
    further: Callable[[], Iterator[list[Tensors]]] | None = None  # healthy ones, a batch at a time
    rough: Callable[[], list[Tensors]] | None = (
        None  # with larger errors, which cross the steps that lie near
    )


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
    only_if_urgent: bool = False  # it cannot be judged at any other time
    defined_in: CodeType | None = None  # a function whose first line is its site
    is_trial: bool = False  # as an autotuner's is: its results are thrown away, so only a crash of it counts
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

    def forecast(self) -> dict[str, Any]:
        """Return the evidence for a crash of the work, if `keep_inputs` has found a reason to expect one."""
        return {}

    def run(self) -> Any:
        """Do the work as the program has asked, and return its output."""
        return self.function(*self.args, **self.kwargs)

    def when_finished(self, examine: Callable[[], None]) -> None:
        """Call `examine` once the results are there, which is usually at once. It comes right after `run`."""
        examine()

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


def _check_results_once(
    results: Tensors, true: Tensors, runs: Sequence[Tensors], is_sampled: bool, rough: Sequence[Tensors] = ()
) -> list[Check]:
    """Check each result that `true` has, with the healthy `runs` so far."""
    checks = []
    for name, right in true.items():
        got, healthy = results.get(name), [run[name] for run in runs if name in run]
        dtype = healthy[0].dtype if healthy else getattr(got, "dtype", right.dtype)
        if malformed := malformed_check(name, got, right.shape, dtype):
            checks.append(malformed)
        elif right.numel():
            others = [
                [t for run in group if (t := run.get(name)) is not None and t.shape == right.shape]
                for group in (runs, rough)
            ]
            checks.append(check_tensor(name, got, right, others[0], others[1], is_sampled))
    return checks


def check_results(results: Tensors, reference: Reference) -> list[Check]:
    """Return a check of each result that the reference has. Further runs are made only while one fails."""
    runs, is_sampled = list(reference.healthy), reference.further is not None
    checks = {c.name: c for c in _check_results_once(results, reference.true, runs, is_sampled=is_sampled)}

    def failing() -> Tensors:
        return {name: reference.true[name] for name, c in checks.items() if not (c.passed or c.form)}

    batches = reference.further() if reference.further else iter(())
    while failing() and (batch := next(batches, None)):
        runs += batch
        checks.update({c.name: c for c in _check_results_once(results, failing(), runs, is_sampled=True)})
    if failing() and reference.rough:
        again = _check_results_once(results, failing(), runs, is_sampled=is_sampled, rough=reference.rough())
        checks.update({check.name: check for check in again})
    return list(checks.values())
