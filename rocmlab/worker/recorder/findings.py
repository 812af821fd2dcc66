"""What the recorder learns of a call, as events for the lab."""

from __future__ import annotations

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmlab.model.codec import encode
from rocmlab.model.errors import DEVICE_ERROR, OUT_OF_MEMORY, one_line
from rocmlab.model.result import Result
from rocmlab.model.site import Site
from rocmlab.ops.aten.real import blame
from rocmlab.ops.aten.slicing import Real
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.causes import cause_of
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import TOO_LARGE, Named, peak
from rocmlab.ops.core.watch import dtype_of
from rocmlab.ops.saved.plain import SUFFIX
from rocmlab.worker.guard import is_called_from
from rocmlab.worker.recorder import journal as j
from rocmlab.worker.recorder.judge_thread import Aside
from rocmlab.worker.recorder.judging import Judged, Verdict, aims, not_judged
from rocmlab.worker.recorder.nonfinite import Origin, Tracker, has_numbers, largest

SWALLOWED = "swallowed"
TRAIL = 2048  # calls whose largest values are remembered
MOST_SAVES = 4  # calls whose tensors are saved
# A float16 backward kernel stores intermediates that may overflow before its result does, from about here.
NEAR_LIMIT = 256.0
# A call whose error has a known cause is still judged, since another fault may come on top of it.
UNJUDGED, PASSED, MINOR, EXPLAINED, SERIOUS = range(5)


def _rank(result: Result) -> int:
    if result.is_serious:
        return EXPLAINED if cause_of(result) else SERIOUS
    return MINOR if result.is_finding else PASSED if result.verdict == "pass" else UNJUDGED


def _is_gpu_fault(said: str) -> bool:
    """Return whether an error's text is the GPU's, and no mere lack of memory."""
    return bool(DEVICE_ERROR.search(said)) and not OUT_OF_MEMORY.search(said)


@dataclass(eq=False)
class Distinct:
    """Calls of one operator with the same sizes, strides, dtypes and choices."""

    number: int
    name: str  # the same in every process
    traits: Traits
    device: torch.device
    odd: bool  # its tensors are not plain ones
    due: float = 1  # the next repeat to judge
    turn: int = 0  # how often it was judged
    worst: int = -1  # the highest rank of the verdicts told
    error: str = ""  # the last one that was told
    complaint: str = ""  # about its input, likewise

    def __post_init__(self) -> None:
        self.at = j.DISTINCT + j.ONE_CALL * self.number
        self.gpu = self.device.index if self.device.type == "cuda" else None
        self.readable = not (self.odd or self.traits.is_collective)


@dataclass(eq=False)
class Step:
    """One operator at one site."""

    number: int
    site: Site
    backward: bool
    recent: deque[float]  # the largest values of its last outputs
    judged: bool = False
    error: str = ""  # of work outside ATen: the last one that was told
    last: Any = None  # its latest distinct call
    next: Any = None  # the step that came after it,
    habit: float = 0  # and how often, if no other ever has
    # By whether it is NaN: how often it gave one, and for one that it made itself, the kind of origin.
    spoilt: dict[bool, int] = field(default_factory=dict)
    kinds: dict[bool, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.at = j.STEPS + j.ONE_STEP * self.number


class Findings:
    def __init__(self, journal: j.Journal, tensors: str, whole_program: bool) -> None:
        self.journal, self.numbers, self.folder = journal, journal.numbers, tensors
        self.tracker, self.aside = Tracker(journal.numbers, whole_program), Aside()
        self.trail: deque[Step] = deque(maxlen=TRAIL)
        self.sizes: deque[float] = deque(maxlen=TRAIL)  # of those steps' outputs
        self.noted: set[tuple[str, str]] = set()
        self.saved: set[tuple[str, int]] = set()
        self.origins = 0

    def note(self, kind: str, name: str = "") -> None:
        if (kind, name) not in self.noted:
            self.noted.add((kind, name))
            self.journal.write(noticed=kind, name=name)

    def scaler_looked(self) -> None:
        self.note("scaler")
        self.tracker.step_skipped()

    def introduce(self, call: Distinct, step: Step, real: Real, measured: bool) -> None:
        """Before its first run, which may be the process's last."""

        def describe() -> Any:
            with suppress(Exception):
                return Judged(real, call.device).case(measured and call.readable).to_json()
            return {"op": "aten", "function": call.traits.label}

        dtypes = [t.dtype for t in tensors_in(real.before.values())]
        scalars = [one for name, one in real.before.items() if name in ("start", "end", "step", "fill_value")]
        counts = scalars and not any(isinstance(one, float) for one in scalars)
        made = real.before.get("dtype") or (dtypes or [torch.int64 if counts else torch.float32])[0]
        floating = any(dtype.is_floating_point or dtype.is_complex for dtype in (*dtypes, made))
        told = {
            "name": call.name,
            "function": call.traits.label,
            "device": str(call.device),
            "at": step.number,
        }
        self.journal.write(call=call.number, case=self.aside(describe), floating=floating, **told)
        if not call.readable:
            reason = call.traits.unjudged or "its tensors are not dense ones on the CPU or a GPU"
            self.tell(call, step, None, Verdict(not_judged(reason)))

    def _now(self, call: Distinct | None, step: Step) -> dict[str, Any]:
        counts = {"repeat": int(self.numbers[call.at]) if call else 0, "pass": int(self.numbers[step.at])}
        return {"of": call and call.number, "at": step.number, "time": time.time(), **counts}

    def raised(self, call: Distinct | None, step: Step, real: Real, error: Exception, waited: bool) -> None:
        """Report an exception and its blame: the script, the kernel, memory, or earlier GPU work."""
        said, device = one_line(error), call.device if call else torch.device("cpu")
        if said != (call or step).error:
            (call or step).error = said
            late = not waited and _is_gpu_fault(said)
            whose = "earlier" if late else self.aside(lambda: blame(real, device, error))
            self.journal.write(raised=said, blame=whose, **self._now(call, step))

    def raised_outside(self, step: Step, error: Exception, certain: bool) -> None:
        """Tell of the GPU's error in a Triton kernel or an extension. Any other is a plain exception."""
        said = one_line(error)
        if _is_gpu_fault(said) and said != step.error:
            step.error = said
            self.journal.write(raised=said, blame="kernel" if certain else "earlier", **self._now(None, step))

    def invalid(self, call: Distinct, step: Step, complaint: str, refused: bool) -> None:
        if complaint != call.complaint:
            call.complaint = complaint
            self.journal.write(invalid=complaint, refused=refused, **self._now(call, step))

    def look_for_swallowed(self, call: Distinct, step: Step, real: Real) -> None:
        """Tell of a call whose output is finite, though each of its inputs counts and one held NaN."""
        if call.worst >= SERIOUS or step.kinds.get(True) == SWALLOWED:
            return
        inputs = (tensor for tensor in call.traits.counted(real.before) if has_numbers(tensor))
        if any(math.isnan(peak(tensor)) for tensor in inputs):
            step.kinds[True] = SWALLOWED
            self._tell_origin(call, step, SWALLOWED, True, {"negative": False})
            self.tracker.swallowed(step.at)

    def _evidence(self, call: Distinct, judged: Judged, rank: int) -> dict[str, Any]:
        """Cases like this very call, and its tensors."""
        found: dict[str, Any] = {}
        with suppress(Exception):
            found["cases"] = [judged.case().to_json(), judged.as_any_call().to_json()]
            path = Path(self.folder, f"{call.name}-{time.time_ns()}{SUFFIX}")
            if self.folder and len(self.saved) < MOST_SAVES and (call.traits.label, rank) not in self.saved:
                self.saved.add((call.traits.label, rank))
                try:
                    found["data"] = str(path) if judged.save(path) else ""
                except OSError:
                    self.note("unsaved")
        return found

    def tell(self, call: Distinct, step: Step, judged: Judged | None, verdict: Verdict) -> None:
        """In full only if it is the worst so far."""
        result = verdict.result
        rank = _rank(result)
        more: dict[str, Any] = {"result": encode(result), "whole": verdict.whole} if rank > call.worst else {}
        if judged and more and result.is_serious:
            more.update(self.aside(lambda: self._evidence(call, judged, rank)))
        call.worst = max(call.worst, rank)
        if rank or more:
            self.journal.write(judged=result.shown, ratio=result.ratio, **more, **self._now(call, step))

    def _verdict(
        self, call: Distinct, real: Real | None, suspect: bool, with_truth: bool
    ) -> tuple[Judged | None, Verdict]:
        if real is None:
            return None, Verdict(not_judged(call.traits.unjudged or TOO_LARGE))
        aimed, call.turn = aims(call.turn, suspect), call.turn + 1
        # Only this thread knows. A checkpoint's layers, which run again inside the pass, count too.
        backward = torch._C._current_graph_task_id() != -1
        return self.aside(
            lambda: (judged := Judged(real, call.device, backward), judged.verdict(aimed, with_truth))
        )

    def judge(self, call: Distinct, step: Step, real: Real | None, sound: bool, suspect: bool) -> None:
        if not sound:
            reason = call.traits.unjudged or "its input already held NaN or infinity"
            self.tell(call, step, None, Verdict(not_judged(reason)))
            return
        step.judged = True
        if call.worst < SERIOUS and (call.worst != UNJUDGED or call.turn < 4):
            self.tell(call, step, *self._verdict(call, real, suspect, False))

    def _remember(self, step: Step, size: float) -> None:
        step.recent.append(size)
        self.trail.append(step)
        self.sizes.append(size)
        if math.inf > size > self.numbers[step.at + j.PEAK]:
            self.numbers[step.at + j.PEAK] = size

    def unseen(self, step: Step, size: float) -> bool:
        """An output's largest value, when its inputs are long gone. Whether it is no news."""
        known = size < math.inf or (nan := math.isnan(size)) in step.spoilt
        if not known:
            step.spoilt[nan] = 0
            if self.origins < 64:
                self.origins += 1
                self._tell_origin(step.last, step, "unseen", nan, {})
        self._remember(step, size)
        return known

    def _tell_origin(self, call: Distinct, step: Step, kind: str, nan: bool, more: dict[str, Any]) -> None:
        layers: dict[str, float] = {}  # the largest value in each of the last modules or lines
        for earlier, size in [*zip(self.trail.copy(), self.sizes.copy())][::-1]:
            name = earlier.site.module or earlier.site.line
            if earlier is step or (len(layers) == 16 and name not in layers):
                break
            if math.isfinite(size) and earlier.site.model == step.site.model:
                layers[name] = max(layers.get(name, 0), size)
        growth = {"trail": [*layers.items()][::-1], "history": [*filter(math.isfinite, step.recent)]}
        self.journal.write(origin=kind, nan=nan, **growth, **more, **self._now(call, step))

    def _kind(
        self, call: Distinct, step: Step, real: Real | None, fed: float, output: Any
    ) -> tuple[str, Any]:
        """Of a NaN or an infinity that the call has made, and what there is to tell of it."""
        judged, verdict = self._verdict(call, real, True, True)
        result, true = verdict.result, verdict.true_peak
        near = step.backward and output.dtype == torch.float16 and max(fed, true or 0) > NEAR_LIMIT
        if result.is_serious and near:
            verdict = replace(verdict, result=not_judged("a float16 gradient was too near its limit"))
        self.tell(call, step, judged, verdict)
        if verdict.result.is_serious or result.is_unjudged:
            return "wrong" if result.is_serious else "unjudged", {}
        return "overflow" if true is not None and math.isfinite(true) else "mathematics", {"true": true}

    def follow(
        self, call: Distinct, step: Step, given: Named, real: Real | None, outputs: list[tuple[Any, float]]
    ) -> bool:
        """A call that was waited for, with the peak of each output. Whether it is fit to be judged."""
        tracker, traits = self.tracker, call.traits
        size = largest([one for _, one in outputs])
        if traits.is_scaler:
            self.scaler_looked()
        # Of a part of a large call, the overwritten inputs are known only by what they were marked with.
        known = real is not None and real.whole
        before = real.before if real and known else given
        if math.isfinite(size):
            if tracker.carriers:
                if tracker.concerns(traits, given):
                    tracker.absorb(traits, tracker.inputs(traits, before, given), bool(outputs))
                tracker.rewritten(traits, [tensor for tensor, _ in outputs])
            if outputs:
                self._remember(step, size)
            return True
        nan, spoilt = math.isnan(size), [tensor for tensor, one in outputs if not math.isfinite(one)]
        inputs = tracker.inputs(
            traits, before, given, () if known else Real(traits, given, given).overwritten
        )
        how, origin = tracker.inherited(traits, given, inputs, nan)
        count = step.spoilt[nan] = step.spoilt.get(nan, 0) + 1
        new = False
        if how != "passed":
            kind = "given" if how == "given" else step.kinds.get(nan, "")
            fed = max((one for one, _, _ in inputs if math.isfinite(one)), default=0.0)
            more: dict[str, Any] = {}
            if how == "made" and (not kind or count & (count - 1) == 0):
                kind, more = self._kind(call, step, real, fed, spoilt[0])
            new = kind == "wrong" or origin is None  # else it is the earlier infinity that has become NaN
            if new and step.kinds.get(nan) != kind:
                limit, negative = torch.finfo(spoilt[0].dtype).max, bool(spoilt[0].amax() < math.inf)
                told = {"dtype": dtype_of(spoilt[0]), "limit": limit, "negative": negative, "fed": fed}
                told["in_optimizer"] = is_called_from(("torch.optim.optimizer",))
                self._tell_origin(call, step, kind, nan, {**told, **more})
            step.kinds[nan] = kind
            origin = Origin(step.at, kind, step.backward, traits.saturates) if new else origin
        if origin or not (nan and traits.moves):  # a NaN from outside stays unmarked until it is used
            tracker.carry(spoilt, origin, new)
        if origin and (step.backward or any(isinstance(tensor, torch.nn.Parameter) for tensor in spoilt)):
            tracker.reach(origin)  # gradients and weights are a training run's results
        self._remember(step, size)
        return origin is None and not nan
