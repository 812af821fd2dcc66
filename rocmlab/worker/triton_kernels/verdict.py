"""Judging a sample of a launch, and telling a fault of the kernel's source from one of its compilation."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

from rocmlab.model import triton_faults as faults
from rocmlab.model.result import Check, leading_check
from rocmlab.ops.core.budget import Unjudged
from rocmlab.worker.triton_kernels.messages import REAL, KernelLine, RunReply, StrayAccess
from rocmlab.worker.triton_kernels.sample import GridSample

SURVEY_EFFORT = 4e8  # to look for other programs that write or read the same elements
MOST_SURVEYED = 4096
MOST_SUSPECT_LINES = 8
RIVALS = "several of its programs write the same elements, so its result depends on their order"
MAYBE_RIVALS = "its data decides where it writes, and programs that were not run may write the same elements"
ATOMICS = "all of its programs add to its results, and they are too many for the interpreter"
NOTHING_WRITTEN = "none of the programs that were run writes anything"


@dataclass(frozen=True)
class LaunchVerdict:
    """The checks of a sample. If one fails seriously, this also says why, and at which line."""

    checks: list[Check]
    fault: str = ""  # one of those in model/triton_faults.py
    line: KernelLine | None = None
    access: str = ""  # of a stray one, in words


def _is_serious(checks: list[Check]) -> bool:
    return any(not (check.passed or check.minor) for check in checks)


def _describe(sample: GridSample, stray: StrayAccess) -> tuple[str, str]:
    """Return the argument that a stray access has left, and the access in words."""
    name, tensor = sample.launch.argument_at(stray.storage, stray.offset)
    first = tensor.storage_offset()
    held = sample.launch.storages[stray.storage].numel() // tensor.itemsize - first
    verb, element = "writes" if stray.is_write else "reads", stray.offset // tensor.itemsize - first
    return name, f"{verb} element {element:,} of {name}, whose memory holds {held:,}"


def stray_verdict(sample: GridSample, must_matter: bool) -> LaunchVerdict | None:
    """Return the verdict on a write outside the arguments, or on such a read. It needs no launch.

    Many kernels read too far and drop what they get. With `must_matter`, such a read is passed over.
    """
    if not sample.truth.strays or sample.truth.doubt:
        return None
    strays = sample.run(rounding=REAL).strays  # an index may come from a rounded float
    if not (stray := max(strays, key=lambda one: one.is_write, default=None)):
        return None
    if must_matter and not stray.is_write:
        other = sample.run(outside_value=1).written
        if [written.values for written in other] == [written.values for written in sample.truth.written]:
            return None
    name, access = _describe(sample, stray)
    fault = faults.STRAY_WRITE if stray.is_write else faults.STRAY_READ
    return LaunchVerdict([Check(name, False, note=f"it {access}")], fault, stray.line, access)


def _source_verdict(sample: GridSample, checks: list[Check], real: RunReply) -> LaunchVerdict:
    """Return the verdict on a source that is wrong in its own dtypes, with a line that is enough for that."""
    if real.overflows and real.reads_huge_numbers:
        raise Unjudged("it overflows, but its input is huge already, as memory that was never written may be")
    suspects = [(faults.OVERFLOW, line) for line in real.overflows]
    suspects += [(faults.LONG_SUM, line) for line in real.long_sums]
    for fault, line in suspects[:MOST_SUSPECT_LINES]:
        if _is_serious(sample.check(sample.values_in(sample.run(rounding=REAL, only_line=line)))):
            return LaunchVerdict(checks, fault, line)
    if not suspects:
        raise Unjudged("its own roundings change its result too much to tell")
    return LaunchVerdict(checks, *suspects[0])


def _survey(sample: GridSample) -> RunReply:
    """Run the sample's programs, their neighbours and then others, to see who else touches their elements."""
    own, (width, height, _) = sample.truth.programs, sample.launch.grid
    near = [program + way * step for step in (1, width, width * height) for way in (1, -1) for program in own]
    others = random.Random(0).sample(range(sample.count), min(sample.count, MOST_SURVEYED))
    programs = [program for program in dict.fromkeys([*own, *near, *others]) if 0 <= program < sample.count]
    return sample.run(programs, max(SURVEY_EFFORT, 6 * sample.truth.effort), finds_races=True)


def _has_rivals(sample: GridSample, survey: RunReply, checks: list[Check]) -> bool:
    """Return whether some programs contest an output that has failed, so that others may too."""
    failed = {check.name for check in checks if not check.passed}
    storages = {output.written.storage for output in sample.outputs if output.name in failed}
    return any(written.storage in storages and any(written.contested) for written in survey.written)


def _compilation_verdict(sample: GridSample) -> LaunchVerdict:
    """Return the verdict on a launch that differs from its source, unless a race could do that."""
    survey = _survey(sample)
    for output in sample.outputs:
        output.is_judged &= ~output.in_run(survey)[1]
    if not (checks := sample.check(sample.got)):
        raise Unjudged(RIVALS)
    if not _is_serious(checks):
        return LaunchVerdict(checks)
    if survey.doubt:
        raise Unjudged(survey.doubt)
    if len(survey.programs) < sample.count:
        if _has_rivals(sample, survey, checks):
            raise Unjudged(RIVALS)
        if survey.reads_whole_numbers and sample.wrong_programs() < 2:
            raise Unjudged(MAYBE_RIVALS)
    if sample.truth.false_hints:
        return LaunchVerdict(checks, faults.FALSE_HINT, sample.truth.false_hints[0])
    for line in sample.truth.undefined_loads[:MOST_SUSPECT_LINES]:
        if _is_serious(sample.check(sample.values_in(sample.run(ones_at=line)))):
            return LaunchVerdict(checks, faults.NO_OTHER, line)
    if survey.missing_barrier:
        return LaunchVerdict(checks, faults.NO_BARRIER, survey.missing_barrier)
    return LaunchVerdict(checks, faults.MISCOMPILED, sample.store_of(leading_check(checks)))


def judge_sample(sample: GridSample) -> LaunchVerdict:
    """Judge what a launch wrote in a sample's elements. Raise Unjudged if the sample cannot tell."""
    if stray := stray_verdict(sample, must_matter=True):
        return stray
    if not sample.outputs:
        if sample.is_whole:
            return LaunchVerdict([Check("arguments", True, note="its source writes nothing")])
        raise Unjudged(NOTHING_WRITTEN)
    if not (checks := sample.check(sample.got)):
        raise Unjudged(sample.truth.doubt or (ATOMICS if sample.has_atomics else RIVALS))
    if all(check.passed for check in checks):
        return LaunchVerdict(checks)
    if sample.truth.doubt:
        raise Unjudged(sample.truth.doubt)
    verdict = LaunchVerdict(checks)
    if _is_serious(checks):
        real = sample.run(rounding=REAL)
        is_source_wrong = _is_serious(sample.check(sample.values_in(real)))
        verdict = _source_verdict(sample, checks, real) if is_source_wrong else _compilation_verdict(sample)
    # An index among the sample's elements would mean nothing to a reader.
    return replace(verdict, checks=[replace(check, at=None) for check in verdict.checks])
