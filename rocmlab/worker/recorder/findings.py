"""What the recorder learns of a call, as events for the lab: its verdict, its error, the NaN that it made."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

from rocmlab.model.codec import encode
from rocmlab.model.errors import DEVICE_ERROR, OUT_OF_MEMORY, one_line
from rocmlab.model.result import Result
from rocmlab.ops.aten.real_call import RealCall, blame_exception
from rocmlab.ops.aten.traits import tensors_in
from rocmlab.ops.core.hardware import cause_of
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import TOO_LARGE, Named, dtype_of, peak
from rocmlab.ops.core.tensor_files import SUFFIX, write_safetensors
from rocmlab.ops.core.work import Work
from rocmlab.worker.guard import is_called_from
from rocmlab.worker.recorder import journal
from rocmlab.worker.recorder.calls import DistinctCall, OperatorStep
from rocmlab.worker.recorder.judged_work import WorkCall, case_of, judge_work, own_work
from rocmlab.worker.recorder.judging import Judged, Judgement, JudgeThread, not_judged, slice_choices
from rocmlab.worker.recorder.nonfinite import NonfiniteTracker, Origin, has_numbers, largest

SWALLOWED = "swallowed"
TRAIL = 2048  # calls whose largest values are remembered
MOST_LAYERS = 16  # of that trail, that an origin is reported with
MOST_LATE_ORIGINS = 64  # that are reported, of those that were read after their inputs had gone
MOST_SAVES = 4  # calls whose tensors are saved
# A float16 backward kernel stores intermediates that may overflow before its result does, from about here.
NEAR_LIMIT = 256.0
# A call whose error has a known cause is still judged, since another fault may come on top of it.
UNJUDGED, PASSED, MINOR, EXPLAINED, SERIOUS = range(5)


def _severity(result: Result) -> int:
    if result.is_serious:
        return EXPLAINED if cause_of(result) else SERIOUS
    if result.is_finding:
        return MINOR
    return PASSED if result.verdict == "pass" else UNJUDGED


def _is_gpu_fault(message: str) -> bool:
    """Return whether an error's text is the GPU's, and no mere lack of memory."""
    return bool(DEVICE_ERROR.search(message)) and not OUT_OF_MEMORY.search(message)


def _is_floating(arguments: Named) -> bool:
    """Return whether a call with these arguments takes or makes floating-point numbers."""
    dtypes = [tensor.dtype for tensor in tensors_in(arguments.values())]
    if arguments.get("dtype"):
        dtypes.append(arguments["dtype"])
    if dtypes:
        return any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    scalars = [arguments[name] for name in ("start", "end", "step", "fill_value") if name in arguments]
    return not scalars or any(isinstance(scalar, float) for scalar in scalars)


class Findings:
    """Judges calls and follows their NaNs for the watcher, and reports each thing to the lab once."""

    def __init__(self, own_journal: journal.Journal, tensors: str, whole_program: bool) -> None:
        self.journal, self.numbers, self.folder = own_journal, own_journal.numbers, tensors
        self.tracker, self.judge_thread = NonfiniteTracker(self.numbers, whole_program), JudgeThread()
        self.trail: deque[OperatorStep] = deque(maxlen=TRAIL)
        self.sizes: deque[float] = deque(maxlen=TRAIL)  # of those steps' outputs
        self.noted: set[tuple[str, str]] = set()
        self.saved: set[tuple[str, int]] = set()
        self.late_origins = 0
        self.on_judged_work: Callable[[Work, bool], None] | None = None  # it hears whether that is wrong

    def note(self, kind: str, name: str = "") -> None:
        """Report something about the program as a whole, the first time that it comes up."""
        if (kind, name) not in self.noted:
            self.noted.add((kind, name))
            self.journal.write(noticed=kind, name=name)

    def note_loss_scaler(self) -> None:
        """Record that a loss scaler has looked at the gradients, which forgives their overflows."""
        self.note("scaler")
        self.tracker.forgive_gradients()

    def save_tensors(self, path: Path, tensors: Mapping[str, Any]) -> None:
        """Write tensors to a file that stays. The guard puts back any file that another module writes."""
        write_safetensors(path, tensors)

    def remove_tensors(self, path: Path) -> None:
        """Remove a file of `save_tensors`, if there is one. The guard leaves it removed."""
        with suppress(OSError):
            path.unlink()

    def introduce(self, call: DistinctCall, step: OperatorStep, arguments: Named, is_measured: bool) -> None:
        """Describe a new distinct call to the lab, before its first run, which may be the process's last."""

        def describe() -> Any:
            with suppress(Exception):
                judged = Judged(RealCall(call.traits, arguments, arguments), call.device)
                return judged.case(is_measured and call.is_readable).to_json()
            return {"op": "aten", "function": call.traits.label}

        self._report_call(call, step, self.judge_thread.run(describe), _is_floating(arguments))

    def introduce_work(self, call: DistinctCall, step: OperatorStep, work: Work) -> None:
        """Describe new distinct work to the lab, before its first run."""
        self._report_call(call, step, case_of(work).to_json(), _is_floating({"read": work.read}))

    def _report_call(self, call: DistinctCall, step: OperatorStep, case: Any, is_floating: bool) -> None:
        self.journal.write(
            call=call.number,
            name=call.name,
            function=call.traits.label,
            device=str(call.device),
            at=step.number,
            case=case,
            floating=is_floating,
            part=call.part and [call.part.case, call.part.grad_layout],
        )
        if not call.is_readable:
            reason = call.traits.unjudged or "its tensors are not dense ones on the CPU or a GPU"
            self._report_verdict(call, step, None, Judgement(not_judged(reason)))

    def _moment(self, call: DistinctCall | None, step: OperatorStep) -> dict[str, Any]:
        """Return the fields that say which call an event is about, and which run of it."""
        counts = {"repeat": int(self.numbers[call.at]) if call else 0, "pass": int(self.numbers[step.at])}
        return {"of": call and call.number, "at": step.number, "time": time.time(), **counts}

    # Errors.

    def report_error(
        self, call: DistinctCall | None, step: OperatorStep, real: RealCall, error: Exception, waited: bool
    ) -> None:
        """Report an exception and its blame: the script, the kernel, memory, or earlier GPU work."""
        message, device = one_line(error), call.device if call else torch.device("cpu")
        if message != (call or step).error:
            (call or step).error = message
            is_late = not waited and _is_gpu_fault(message)
            whose = (
                "earlier" if is_late else self.judge_thread.run(lambda: blame_exception(real, device, error))
            )
            self.journal.write(raised=message, blame=whose, **self._moment(call, step))

    def report_outside_error(self, step: OperatorStep, error: Exception, is_certain: bool) -> None:
        """Report the GPU's error in a Triton kernel or an extension. Any other is a plain exception."""
        message = one_line(error)
        if _is_gpu_fault(message) and message != step.error:
            step.error, whose = message, "kernel" if is_certain else "earlier"
            self.journal.write(raised=message, blame=whose, **self._moment(None, step))

    def report_forecast(self, call: DistinctCall, step: OperatorStep, facts: dict[str, Any]) -> None:
        """Report why work that is about to run may crash. Afterwards there may be no process to tell it."""
        self.journal.write(foreseen=facts, **self._moment(call, step))

    def report_invalid(self, call: DistinctCall, step: OperatorStep, complaint: str, refused: bool) -> None:
        """Report an input that the kernel does not take, and whether the call was `refused` for that."""
        if complaint != call.complaint:
            call.complaint = complaint
            self.journal.write(invalid=complaint, refused=refused, **self._moment(call, step))

    def report_stray_write(self, call: DistinctCall, step: OperatorStep, tensor: str) -> None:
        """Report that a kernel has changed this tensor, which it was not given."""
        call.has_strayed = True
        earlier = next((before for before in reversed(self.trail.copy()) if before.site != step.site), None)
        self.journal.write(
            stray=tensor, after=earlier.site.line if earlier else "", **self._moment(call, step)
        )

    # Verdicts.

    def may_learn(self, call: DistinctCall) -> bool:
        """Return whether judging a call again could tell anything new."""
        return call.worst < SERIOUS and (call.worst != UNJUDGED or call.turn < 4)

    def judge(
        self, call: DistinctCall, step: OperatorStep, real: RealCall | None, is_sound: bool, is_suspect: bool
    ) -> None:
        """Judge a finished call and report the verdict, unless more of those can tell nothing new."""
        if not is_sound:
            reason = call.traits.unjudged or "its input already held NaN or infinity"
            self._report_verdict(call, step, None, Judgement(not_judged(reason)))
            return
        step.was_judged = True
        if self.may_learn(call):
            self._report_verdict(call, step, *self._judgement(call, real, is_suspect, with_truth=False))

    def _judgement(
        self, call: DistinctCall, real: RealCall | None, is_suspect: bool, with_truth: bool
    ) -> tuple[Judged | Work | None, Judgement]:
        if real is None:
            return None, Judgement(not_judged(call.traits.unjudged or TOO_LARGE))
        choices, call.turn = slice_choices(call.turn, is_suspect), call.turn + 1
        if isinstance(real, WorkCall):
            return real.work, judge_work(real.work, real.named_results)
        # Only this thread knows. A checkpoint's layers, which run again inside the pass, count too.
        in_backward = torch._C._current_graph_task_id() != -1

        def work() -> tuple[Judged, Judgement]:
            judged = Judged(real, call.device, in_backward)
            return judged, judged.verdict(choices, with_truth)

        return self.judge_thread.run(work)

    def _evidence_stem(self, call: DistinctCall, severity: int) -> Path | None:
        """Return how the files of a wrong call's evidence are to be named, unless enough have been saved."""
        key = call.traits.label, severity
        if not self.folder or len(self.saved) >= MOST_SAVES or key in self.saved:
            return None
        self.saved.add(key)
        return Path(self.folder, f"{call.name}-{time.time_ns()}")

    def _evidence(self, judged: Judged | Work, stem: Path | None) -> dict[str, Any]:
        """Return an event's fields: cases like a wrong call and a file of its tensors, or work's facts."""
        fields: dict[str, Any] = {}
        try:
            if isinstance(judged, Work):
                with own_work():
                    return {"facts": judged.evidence(stem)}
            fields["cases"] = [judged.case().to_json(), judged.as_any_call().to_json()]
            if stem:
                fields["data"] = f"{stem}{SUFFIX}" if judged.save(stem.with_suffix(SUFFIX)) else ""
        except Exception as error:
            if isinstance(error, OSError):
                self.note("unsaved")
        return fields

    def _report_verdict(
        self, call: DistinctCall, step: OperatorStep, judged: Judged | Work | None, judgement: Judgement
    ) -> None:
        """Report a verdict, with its whole result only if it is the call's worst so far."""
        result, severity = judgement.result, _severity(judgement.result)
        fields: dict[str, Any] = {}
        if severity > call.worst:
            call.worst = severity
            fields = {"result": encode(result), "whole": judgement.whole}
            if judged and result.is_serious:
                gather = functools.partial(self._evidence, judged, self._evidence_stem(call, severity))
                fields.update(gather() if isinstance(judged, Work) else self.judge_thread.run(gather))
        if fields or severity != UNJUDGED:
            self.journal.write(judged=result.shown, ratio=result.ratio, **fields, **self._moment(call, step))
        if self.on_judged_work and isinstance(judged, Work):
            self.on_judged_work(judged, result.is_serious)

    # NaN and infinity.

    def _remember_peak(self, step: OperatorStep, size: float) -> None:
        step.recent.append(size)
        self.trail.append(step)
        self.sizes.append(size)
        if math.inf > size > self.numbers[step.at + journal.PEAK]:
            self.numbers[step.at + journal.PEAK] = size

    def add_late_peak(self, step: OperatorStep, size: float) -> bool:
        """Record an output's peak that was read after its inputs had gone.

        Return whether it is the step's first NaN, or its first infinity.
        """
        is_new = not size < math.inf and math.isnan(size) not in step.nonfinite_counts
        if is_new:
            step.nonfinite_counts[math.isnan(size)] = 0
            if self.late_origins < MOST_LATE_ORIGINS:
                self.late_origins += 1
                self._report_origin(step.last, step, "unseen", math.isnan(size), {})
        self._remember_peak(step, size)
        return is_new

    def look_for_swallowed(self, call: DistinctCall, step: OperatorStep, real: RealCall) -> None:
        """Report a call whose output is finite, though each of its inputs counts and one held NaN."""
        if call.worst >= SERIOUS or step.origin_kinds.get(True) == SWALLOWED:
            return
        inputs = (tensor for tensor in call.traits.numbers_used(real.before) if has_numbers(tensor))
        if any(math.isnan(peak(tensor)) for tensor in inputs):
            step.origin_kinds[True] = SWALLOWED
            self._report_origin(call, step, SWALLOWED, True, {"negative": False})
            self.tracker.add_swallowed(step.at)

    def _report_origin(
        self, call: DistinctCall, step: OperatorStep, kind: str, is_nan: bool, fields: dict[str, Any]
    ) -> None:
        """Report where a NaN or an infinity began, with how the values grew before it."""
        layers: dict[str, float] = {}  # the largest value in each of the last modules or lines
        for earlier, size in [*zip(self.trail.copy(), self.sizes.copy())][::-1]:
            name = earlier.site.module or earlier.site.line
            if earlier is step or (len(layers) == MOST_LAYERS and name not in layers):
                break
            if math.isfinite(size) and earlier.site.model == step.site.model:
                layers[name] = max(layers.get(name, 0), size)
        growth = {"trail": [*layers.items()][::-1], "history": [*filter(math.isfinite, step.recent)]}
        self.journal.write(origin=kind, nan=is_nan, **growth, **fields, **self._moment(call, step))

    def _judge_origin(
        self, call: DistinctCall, step: OperatorStep, real: RealCall | None, input_peak: float, output: Any
    ) -> tuple[str, dict[str, Any]]:
        """Judge a call that has made a NaN or an infinity. Return the origin's kind, and event fields."""
        judged, judgement = self._judgement(call, real, is_suspect=True, with_truth=True)
        result, true = judgement.result, judgement.true_peak
        is_float16_gradient = step.backward and output.dtype == torch.float16
        if result.is_serious and is_float16_gradient and max(input_peak, true or 0) > NEAR_LIMIT:
            judgement = replace(judgement, result=not_judged("a float16 gradient was too near its limit"))
        self._report_verdict(call, step, judged, judgement)
        if judgement.result.is_serious:
            return "wrong", {}
        if result.is_unjudged:
            return "unjudged", {}
        return "overflow" if true is not None and math.isfinite(true) else "mathematics", {"true": true}

    def follow_nonfinite(
        self,
        call: DistinctCall,
        step: OperatorStep,
        arguments: Named,
        real: RealCall | None,
        outputs: list[tuple[Any, float]],
    ) -> bool:
        """Follow NaNs and infinities through a finished call, given each output with its peak.

        Return whether the call is fit to be judged.
        """
        tracker, traits = self.tracker, call.traits
        size = largest([output_peak for _, output_peak in outputs])
        if traits.is_scaler:
            self.note_loss_scaler()
        # Of a part of a large call, the overwritten inputs are known only by what they were marked with.
        has_inputs = real is not None and real.whole
        before = real.before if real and has_inputs else arguments
        if math.isfinite(size):
            if tracker.carriers:
                if tracker.reads_a_carrier(traits, arguments):
                    tracker.absorb(traits, tracker.inputs(traits, before, arguments), bool(outputs))
                tracker.clear_rewritten(traits, [tensor for tensor, _ in outputs])
            if outputs:
                self._remember_peak(step, size)
            return True
        is_nan = math.isnan(size)
        nonfinite = [tensor for tensor, output_peak in outputs if not math.isfinite(output_peak)]
        lost = () if has_inputs else RealCall(traits, arguments, arguments).overwritten
        inputs = tracker.inputs(traits, before, arguments, lost)
        how, origin = tracker.source_of(traits, arguments, inputs, is_nan)
        count = step.nonfinite_counts[is_nan] = step.nonfinite_counts.get(is_nan, 0) + 1
        is_new = False
        if how != "passed":
            kind = "given" if how == "given" else step.origin_kinds.get(is_nan, "")
            input_peak = max((read.peak for read in inputs if math.isfinite(read.peak)), default=0.0)
            fields: dict[str, Any] = {}
            if how == "made" and (not kind or count & (count - 1) == 0):  # the 1st, 2nd, 4th and so on
                kind, fields = self._judge_origin(call, step, real, input_peak, nonfinite[0])
            is_new = kind == "wrong" or origin is None  # else it is the earlier infinity that has become NaN
            if isinstance(real, WorkCall) and not is_nan and kind in ("mathematics", "unjudged"):
                is_new = False  # it may have been asked for, as a mask's is
            if is_new and step.origin_kinds.get(is_nan) != kind:
                fields.update(_output_fields(nonfinite[0]), fed=input_peak)
                self._report_origin(call, step, kind, is_nan, fields)
            step.origin_kinds[is_nan] = kind
            if is_new:
                origin = Origin(step.at, kind, step.backward, traits.saturates)
        if origin or not (is_nan and traits.moves):  # a NaN from outside stays unmarked until it is used
            tracker.carry(nonfinite, origin, is_new)
        if origin and (step.backward or any(isinstance(tensor, torch.nn.Parameter) for tensor in nonfinite)):
            tracker.reach(origin)  # gradients and weights are a training run's results
        self._remember_peak(step, size)
        return origin is None and not is_nan


def _output_fields(output: Any) -> dict[str, Any]:
    """Return what an origin's event says of the output that holds the NaN or the infinity."""
    return {
        "dtype": dtype_of(output),
        "limit": torch.finfo(output.dtype).max,
        "negative": bool(output.amax() < math.inf),
        "in_optimizer": is_called_from(("torch.optim.optimizer",)),
    }
