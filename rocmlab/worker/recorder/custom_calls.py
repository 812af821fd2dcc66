"""Custom operators as a source of work: each is compared with its CPU kernel, or itself in a wider dtype."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocmlab.model.result import Check
from rocmlab.model.work_kinds import CUSTOM
from rocmlab.ops.aten.real_call import RealCall, map_tensors
from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core import hardware
from rocmlab.ops.core.budget import NO_MEMORY, Unjudged, spacing
from rocmlab.ops.core.custom_operators import span_of, strided_copy
from rocmlab.ops.core.general_judge import SAME_KERNEL
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import TOO_LARGE, Named, dtype_of, products_allow_tf32
from rocmlab.ops.core.work import Reference, Tensors, Work
from rocmlab.worker.recorder.custom_checks import check_custom_results, is_far
from rocmlab.worker.recorder.custom_effects import Conduct, why_not_repeated
from rocmlab.worker.recorder.custom_reruns import (
    GuardedRerun,
    KernelRaised,
    Route,
    checks_its_dtypes,
    named_results,
)
from rocmlab.worker.recorder.judged_work import WorkCall, own_work
from rocmlab.worker.recorder.nonfinite import has_numbers

MOST_ELEMENTS = 1 << 27  # of all its tensors; a custom operator's call cannot be cut
QUICK_ON_CPU, MOST_ON_CPU = 1 << 23, 1 << 25  # a larger call is first tried on its own device, or only there
MOVES = 8  # runs on moved inputs, at the most
LEAST_ROUNDOFF = 2.0**-18  # 64 roundings of float32, for the sums and functions that a kernel computes in it
UNEVEN = 0.987654321  # of a rounding, so that a move changes all the bits that a wider dtype has added
TF32_ROUNDOFF = 2.0**-11
_harmless: dict[Traits, Conduct] = {}  # of each operator's last observed call, if that had no obstacle
_checks_dtypes: dict[tuple[Any, ...], bool] = {}


def _is_serious(checks: list[Check]) -> bool:
    return not all(check.passed or check.minor for check in checks)


class CustomCall(Work):
    """One call of an operator that a library or the program has added to torch."""

    def __init__(self, traits: Traits, args: Any, kwargs: Any, device: Any) -> None:
        super().__init__(CUSTOM, traits.label, traits.run, args, kwargs, traits.owner)
        self.traits, self.device, self.arguments = traits, device, traits.by_name(args, kwargs)
        self._kept: Named | None = None  # the arguments as they were
        self._conduct: Conduct | None = None
        self._obstacle = ""
        self._got: Tensors = {}
        self._reference = Reference({})
        self._seeded = torch.Generator().manual_seed(0)
        self._has_tf32_call = False

    def keep_inputs(self) -> None:
        """Copy every input, since a kernel may write to more of them than its schema says."""
        self._obstacle = why_not_repeated(self.traits, self.arguments)
        if max(self._elements, sum(map(span_of, self.read))) > MOST_ELEMENTS:
            self._obstacle = self._obstacle or TOO_LARGE
        if not self._obstacle:
            self._obstacle = NO_MEMORY
            copies = {id(t): strided_copy(t, t.dtype, t.device) for t in self.read}
            self._kept = {n: map_tensors(v, lambda t: copies[id(t)]) for n, v in self.arguments.items()}
            self._obstacle, self._conduct = "", Conduct()

    def run(self) -> Any:
        with ExitStack() as watching:
            try:
                if self._conduct:
                    watching.enter_context(self._conduct.observed(self.device))
            except Unjudged as reason:
                self._obstacle = str(reason)
            return super().run()

    def results(self, output: Any) -> Tensors:
        self._got = {
            name: t.detach() for name, t in named_results(self.traits, self.arguments, output).items()
        }
        return self._got

    @property
    def _elements(self) -> int:
        return sum(tensor.numel() for tensor in self.read)

    @property
    def _narrowest(self) -> Any:
        """The narrowest floating dtype among the inputs, float8 aside."""
        dtypes = (tensor.dtype for tensor in self.read if tensor.is_floating_point())
        return max((dtype for dtype in dtypes if dtype.itemsize > 1), key=spacing, default=None)

    def _settle_conduct(self) -> Conduct:
        """Return what the operator does, or raise Unjudged if that forbids calling it again."""
        is_out_of_turn = not (self._conduct or self._obstacle)  # it has made a NaN
        if is_out_of_turn and self.traits in _harmless and not self.traits.writes:
            self.keep_inputs()
            self._conduct = _harmless[self.traits]
        if why := self._obstacle or (self._conduct.obstacle if self._conduct else "its inputs were not kept"):
            raise Unjudged(why)
        assert self._conduct
        if self._has_compiled_kernel(self.device.type.upper()):  # a workaround's code may stand before it
            self._conduct.kinds.add("extension")
        _harmless[self.traits] = self._conduct
        return self._conduct

    def _routes(self, conduct: Conduct) -> list[Route]:
        """Return the ways in which it can be run more exactly, the most exact first."""
        narrow, is_on_cpu = self._narrowest, self.device.type == "cpu"
        wider = [dtype for dtype in (torch.float64, torch.float32) if dtype.itemsize > narrow.itemsize]
        if "triton" in conduct.kinds:  # its compiler may abort on float64
            wider = [dtype for dtype in wider if dtype != torch.float64]
        in_place = [Route(is_on_cpu, dtype) for dtype in wider]
        # A kernel for every device may hand the CPU's memory to the GPU, unless it is made of ATen calls.
        is_plain = conduct.kinds == {"own"} and self._has_kernel("CompositeExplicitAutograd")
        if is_on_cpu or not (self._has_kernel("CPU") or is_plain) or self._elements > MOST_ON_CPU:
            return in_place
        on_cpu = [Route(True, torch.float64), Route(True, torch.float32)][: 1 + (narrow != torch.float64)]
        return on_cpu + in_place if self._elements <= QUICK_ON_CPU else in_place + on_cpu

    def _has_kernel(self, key: str) -> bool:
        return bool(self.traits.function.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)))

    def _has_compiled_kernel(self, key: str) -> bool:
        """Return whether the dispatcher knows a signature in C++ for the kernel with this key."""
        kernels = torch._C._dispatch_dump(self.traits.function.name())
        return bool(re.search(rf"^{key}: .* :: \((?!none)", kernels, re.MULTILINE))

    def _device_of(self, route: Route) -> Any:
        return torch.device("cpu") if route.on_cpu else self.device

    def _is_safe(self, route: Route, conduct: Conduct) -> bool:
        """Return whether the kernel on a route either reads the wider dtype as what it is, or refuses it."""
        assert self._kept
        is_other_kernel = self._device_of(route) != self.device and self._has_kernel("CPU")
        dtypes = tuple(tensor.dtype for tensor in self.read)
        if not (conduct.has_compiled_kernel or is_other_kernel):
            return True
        # A kernel may return before it looks at the dtypes if a tensor is empty.
        is_filled = tuple(bool(tensor.numel()) for tensor in self.read)
        if not any(filled and route.dtype_for(dtype) != dtype for filled, dtype in zip(is_filled, dtypes)):
            return True
        if (key := (self.traits, route, dtypes, is_filled)) not in _checks_dtypes:
            _checks_dtypes[key] = checks_its_dtypes(self.traits, self._kept, self._device_of(route), route)
        return _checks_dtypes[key]

    def _rerun(self, route: Route, roundoff: float = 0.0) -> Tensors:
        """Call the operator on copies, each floating number of which is moved up or down by `roundoff`."""
        assert self._kept

        def copy(tensor: Any) -> Any:
            made = strided_copy(
                tensor, route.dtype_for(tensor.dtype), "cpu" if route.on_cpu else tensor.device
            )
            if roundoff and has_numbers(made):
                memory = made.as_strided((made.untyped_storage().nbytes() // made.element_size(),), (1,))
                signs = torch.randint(2, memory.shape, generator=self._seeded, dtype=torch.int8) * 2 - 1
                moves = memory.nan_to_num(0, 0, 0) * (roundoff * UNEVEN)
                # A whole number may be an index or a count, and must still be cut to the same one.
                is_whole = memory == memory.round()
                memory += moves.clamp(0, 0.25).where(is_whole, moves * signs.to(memory.device))
            return made

        room = route.wide.itemsize // self._narrowest.itemsize if route.wide else 1
        rerun = GuardedRerun(self.traits, room)
        results = rerun.run(self._kept, self._device_of(route), copy)
        self._has_tf32_call |= rerun.has_tf32_call
        return results

    def _truth(self, conduct: Conduct) -> tuple[Route, Tensors]:
        """Return the first route that the operator takes, and its results there."""
        if self._narrowest is None:
            raise Unjudged("it takes no floating numbers that could be widened")
        if self.device.type == "cpu" and self._narrowest == torch.float64:
            raise Unjudged(SAME_KERNEL)
        why = "it has neither a CPU kernel nor one for a wider dtype"
        for route in self._routes(conduct):
            if not self._is_safe(route, conduct):
                why = "its kernel does not check its dtypes, and could misread a wider one"
                continue
            with suppress(KernelRaised):
                return route, self._rerun(route)
        raise Unjudged(why)

    def _roundoff(self, conduct: Conduct) -> float:
        """Return by how much rounding may move a number in the real call."""
        roundoff = max(spacing(self._narrowest) / 2, LEAST_ROUNDOFF)
        may_cut = "triton" in conduct.kinds or self._has_tf32_call or products_allow_tf32()
        return max(roundoff, TF32_ROUNDOFF) if may_cut and hardware.has_tf32(self.device) else roundoff

    def _healthy_runs(self, route: Route, true: Tensors, roundoff: float) -> Iterator[Tensors]:
        """Yield results that show how much rounding explains. Each is computed when it is asked for."""
        # Moves at random cancel in a long sum, whose own roundings need not.
        yield {name: t * (1 + roundoff) if has_numbers(t) else t for name, t in true.items()}
        for _ in range(MOVES):
            with suppress(KernelRaised):  # a move may leave the operator's domain
                yield self._rerun(route, roundoff)
        # A second compiled kernel shows how roughly the operator's authors mean it to compute in this dtype.
        if self._device_of(route) != self.device and self._has_compiled_kernel("CPU"):
            with suppress(KernelRaised):
                results = self._rerun(Route(on_cpu=True))
                alike = (
                    name for name, t in results.items() if has_numbers(t) and t.shape == true[name].shape
                )
                yield {name: results[name] for name in alike if not is_far(results[name], true[name])}

    def reference(self) -> Reference:
        if (
            self._got
            and all(not t.numel() for t in self._got.values())
            and not all(t.numel() for t in self.read)
        ):
            return Reference(self._got)
        conduct = self._settle_conduct()
        route, true = self._truth(conduct)
        where = "by its CPU kernel" if self._device_of(route) != self.device else "by itself"
        self.notes.append(f"Judged {where}, in {str(route.wide).removeprefix('torch.')}.")
        for run in self._healthy_runs(route, true, self._roundoff(conduct)):
            self._reference = Reference(true, [*self._reference.healthy, run])
            with suppress(Unjudged):
                if all(check.passed for check in self.checks(self._got, self._reference)):
                    return self._reference
        if _is_serious(self.checks(self._got, self._reference)) and (
            self._is_wrong_on(route) or not self._is_wrong_on(Route(on_cpu=False))
        ):
            raise Unjudged("it gives other results each time: it has a state, draws random numbers, or races")
        return self._reference

    def _is_wrong_on(self, route: Route) -> bool:
        """Return whether the operator's results on a route are seriously wrong, or it raises there."""
        try:
            results = self._rerun(route)
        except KernelRaised:
            return True
        as_given = {name: t.to(self._got[name].dtype) for name, t in results.items() if name in self._got}
        return _is_serious(self.checks(as_given, self._reference))

    def checks(self, results: Tensors, reference: Reference) -> list[Check]:
        return check_custom_results(results, reference)

    def evidence(self, stem: Path | None) -> dict[str, Any]:
        """Return the outputs' dtypes, and the routes on which this very call is right, the cheapest first."""
        conduct, mending = self._settle_conduct(), []
        for route in sorted(self._routes(conduct), key=lambda route: (route.on_cpu, route.wide.itemsize)):
            with suppress(Unjudged):
                if self._is_safe(route, conduct) and not self._is_wrong_on(route):
                    moves = self._device_of(route) != self.device
                    mending.append({"on_cpu": moves, "wide": str(route.wide).removeprefix("torch.")})
        narrow = str(self._narrowest).removeprefix("torch.")
        outputs = {
            int(n[7:]): dtype_of(t) for n, t in self._got.items() if n.removeprefix("output_").isdigit()
        }
        dtypes = [outputs.get(at, narrow) for at in range(max(outputs, default=-1) + 1)]
        return {"dtype": narrow, "output_dtypes": dtypes, "right_with": mending}


@dataclass(frozen=True)
class RealCustomCall(WorkCall):
    """A custom operator's call, as the watcher follows it. It has its results once it has its output."""

    def with_output(self, output: Any) -> RealCall:
        return replace(self, output=output, named_results=self.work.results(output))


def as_custom_call(real: RealCall, args: Any, kwargs: Any, device: Any, is_judged: bool) -> RealCustomCall:
    """Return a call that is about to be made with its work, whose `run` makes it."""
    work = CustomCall(real.traits, args, kwargs, device)
    if is_judged:
        with suppress(Exception), own_work():  # its `reference` then says why it cannot be judged
            work.keep_inputs()
    return RealCustomCall(real.traits, real.before, real.after, None, real.whole, work)
