"""The step for a program that runs, but whose result is wrong: compare whole runs, layer by layer.

The program is compared with itself in float32, with other builds, devices or machines, and last with its own
repeat. That repeat also judges the calls at which the others have parted, which tells a wrong kernel from a
dtype that is too coarse.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rocmlab.engine.side_installer import SideInstaller
from rocmlab.engine.trace_file import shared_tensors
from rocmlab.investigation.analysis.layer_comparison import (
    DRIFT,
    ELSEWHERE,
    FLOAT32,
    REPEAT,
    UNEXPLAINED,
    LayerComparison,
    Parting,
    compare_layers,
    compare_with_trace,
)
from rocmlab.investigation.investigate.compared_runs import ComparedRuns, culprit_of, unjudged
from rocmlab.investigation.investigate.compiled_search import COMPILATION_OFF
from rocmlab.investigation.investigate.fixing import ProgramFault
from rocmlab.investigation.investigate.monitor import WorkToRepeat
from rocmlab.investigation.investigate.precision import PrecisionFixer, has_float32s_results, suspect_parting
from rocmlab.investigation.investigate.state import InvestigationState, Investigator
from rocmlab.investigation.other_builds.candidates import BuildChooser
from rocmlab.investigation.other_builds.consent import DownloadConsent
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.model.errors import LabError
from rocmlab.model.layer_trace import WORK, LayerTrace
from rocmlab.model.work_kinds import COMPILED
from rocmlab.ops.core.widening import float32_remedy
from rocmlab.worker.layers.tracer import TraceOptions

MOST_SUSPECTS = 8  # steps of one comparison whose calls are judged
SUSPECT_GROWTH = 4  # a call that makes a difference this many times as large is worth judging


def _suspects(comparison: LayerComparison) -> list[tuple[str, str, str, int]]:
    """Return the steps at which a wrong kernel could be why the runs part, as `TraceOptions` names them."""
    unexplained = [p for p in comparison.partings if p.why == UNEXPLAINED]
    sudden = [p for p in comparison.partings if p.why == DRIFT and p.difference > SUSPECT_GROWTH * p.fed]
    turns: dict[tuple[str, str, str], int] = {}
    for parting in (*unexplained, *sudden):
        step = parting.tensor.step
        if step.function and step.role != WORK:
            turns.setdefault((step.function, step.site.line, step.site.module), parting.tensor.turn)
    return [(*step, turn) for step, turn in turns.items()][:MOST_SUSPECTS]


class _WholeRuns:
    """Makes the runs that are compared. `state` keeps up, so that it holds after a stop too."""

    def __init__(self, investigator: Investigator, state: InvestigationState) -> None:
        self.investigator, self.runs, self.state = investigator, investigator.runs, state
        self.base = state.last_run  # the run that the others are compared with
        self.judged_run = self.base  # the last in which suspect calls were judged
        self.wide = LayerTrace()  # of the run in float32
        self.found = ComparedRuns(self._named(self.base.layers))

    def _named(self, trace: LayerTrace) -> LayerTrace:
        """Return a trace with its machine: a GPU if the program has used one, and without any path."""
        machine = max(self.state.machines.values(), key=lambda machine: machine.kind != "cpu")
        return replace(trace, machine=str(replace(machine, executable="", side="")))

    @property
    def state_now(self) -> InvestigationState:
        return replace(self.state, compared=self.found)

    def _add_gap(self, gap: str) -> None:
        self.found = replace(self.found, gaps=(*self.found.gaps, gap))

    def _add(self, comparison: LayerComparison) -> LayerComparison:
        self.found = replace(self.found, comparisons=(*self.found.comparisons, comparison))
        if gap := comparison.gap:
            self._add_gap(gap)
        return comparison

    def _trace_with(self, **options: object) -> None:
        """Change how this run's and all later ones' layers are traced."""
        layers = replace(self.runs.recorder.layers or TraceOptions(), **options)  # type: ignore[arg-type]
        self.runs.recorder = replace(self.runs.recorder, layers=layers)

    def _run(self, doing: str, change: Change) -> ProgramRun:
        run = self.runs.watch(
            doing, self.base.change.plus(change), WorkToRepeat(self.base), brief=self.base.was_cut
        )
        self.runs.stop.check()
        return run

    def _shows_culprit(self, run: ProgramRun) -> bool:
        """Return whether a run of the program as it is has failed anew. The usual steps then take over."""
        if not (run.culprits or (run.end.failure and not self.base.end.failure)):
            return False
        is_uncompiled = run.change.switches != self.state.last_run.change.switches
        needs_compilation_off = self.state.needs_compilation_off or is_uncompiled
        self.state = replace(self.state, last_run=run, needs_compilation_off=needs_compilation_off)
        return True

    def compare(self) -> None:
        """Make every comparison, and follow up the first fault that one of them shows."""
        if not self._make_comparable():
            return
        against_float32 = self._compare_with_float32()
        self._compare_elsewhere()
        repeat = self._repeat()
        if not repeat:
            return
        # A call that gives two results, or another than elsewhere, is not the dtype's fault.
        for comparison in (repeat, *self.found.comparisons):
            if comparison.kind != FLOAT32 and comparison.fault:
                return self._name_parting(comparison, comparison.fault)
        if against_float32 and (parting := suspect_parting(self.base.layers, against_float32)):
            self._fix_precision(
                against_float32, parting, is_steady=_is_steady(repeat, against_float32, parting)
            )

    def _make_comparable(self) -> bool:
        """Run the program anew, if it has compiled its layers or drawn numbers that no other run would draw.

        Return whether the comparisons can go on.
        """
        trace, change, notes = self.base.layers, Change(), []
        if COMPILED in self.base.summary.work_kinds:
            change = replace(COMPILATION_OFF, words="")
            notes.append("torch.compile was off, which shows each layer")
        if trace.has_own_draws:
            notes.append("its random numbers were drawn in a way that every device, dtype and build share")
        self._trace_with(shares_draws=True)
        if notes:
            self.state = self.state.with_note(f"In the runs that were compared, {', and '.join(notes)}.")
            run = self._run("Running it so that other runs can be compared with it", change)
            if self._shows_culprit(run):
                return False
            self.base, self.found = run, ComparedRuns(self._named(run.layers))
        if others := self.base.layers.other_processes:
            self.state = self.state.with_note(f"Layers were compared in one of its {others + 1} processes.")
        if error := self.base.layers.error:
            self.state = self.state.with_note(f"Some tensors could not be traced: {error}")
        if not self.base.layers.tensors:
            self._add_gap("it computed no tensor that two runs could be compared by")
        return bool(self.base.layers.tensors)

    def _trace_of(self, doing: str, change: Change, other: str) -> LayerTrace | None:
        """Return the trace of a run with a change. If that run breaks off, leave a gap and return None."""
        with unjudged(self.runs):
            run = self._run(doing, change)
        if run.end.failure not in ("", "wrong"):
            self._add_gap(f"{other} could not be compared, since it {run.end.message.rstrip('.')}")
            return None
        return run.layers

    def _compare_with_float32(self) -> LayerComparison | None:
        dtypes, other = self.base.layers.narrow_dtypes, "the run in float32"
        if not dtypes:
            return None
        if not (
            wide := self._trace_of("Running it in float32", Change.of_remedy(float32_remedy(dtypes)), other)
        ):
            return None
        self.wide = wide
        return self._add(compare_layers(self.base.layers, wide, FLOAT32, other))

    def _compare_elsewhere(self) -> None:
        """Compare the program with the traces, devices and builds that the user has asked for."""
        for name, against in self.investigator.against.items():
            if isinstance(against, LayerTrace):
                self._add(compare_with_trace(shared_tensors(self.base.layers), against))
            else:
                self._compare_with(against, f"on {name}")
        for change in self._other_builds():
            self._compare_with(change, f"with {change.packages and change.packages.title}")

    def _compare_with(self, change: Change, how: str) -> None:
        if trace := self._trace_of(f"Running it {how}", change, f"the run {how}"):
            self._add(compare_layers(self.base.layers, trace, ELSEWHERE, f"the run {how}"))

    def _other_builds(self) -> Iterator[Change]:
        """Install the builds that the user has named, or else the likeliest other one, and yield each."""
        request, runs = self.investigator.request, self.runs
        if not request.builds or self.state.build_search:
            return
        consent = DownloadConsent(runs.front_end.ask, runs.stop, request.yes, True)
        installer = SideInstaller(runs.program.python, consent, runs.stop)
        named = self.investigator.named_builds
        builds = (
            named or BuildChooser.of(installer.installation).candidates((), request.index_url or "", True)[:1]
        )
        if not builds:
            self._add_gap("no other build is known for this machine, so name one")
        for packages in builds:
            try:
                yield Change.of_packages(installer.environment_for(packages, not named))
            except LabError as error:
                self._add_gap(f"{packages.label} could not be compared: {str(error).rstrip('.')}")

    def _repeat(self) -> LayerComparison | None:
        """Compare the program with its repeat, and have suspect calls judged. Return None if one is wrong."""
        suspects = [step for comparison in self.found.comparisons for step in _suspects(comparison)]
        self._trace_with(suspects=suspects)
        run = self._run("Running it again", Change())
        repeat = compare_layers(self.base.layers, run.layers, REPEAT, "its own repeat")
        if self._shows_culprit(run):
            self.found = replace(self.found, comparisons=(*self.found.comparisons, repeat))
            return None
        self._add(repeat)
        if repeat.fault and (further := [step for step in _suspects(repeat) if step not in suspects]):
            self._trace_with(suspects=suspects + further)
            run = self._run("Judging the calls at which the two runs part", Change())
            if self._shows_culprit(run):
                return None
        self.judged_run = run
        return repeat

    def _name_parting(self, comparison: LayerComparison, parting: Parting) -> None:
        """Make a call the culprit, though no judge has found it wrong."""
        function, calls = parting.tensor.step.function, self.judged_run.summary.results
        verdicts = {call.shown for call in calls if call.details["function"] == function}
        is_right_here = bool(verdicts) and verdicts <= {"pass", "minor"}
        fault = ProgramFault(culprit_of(parting, comparison, is_right_here=is_right_here), self.base)
        self.state = self.state.with_fault(fault)

    def _fix_precision(self, comparison: LayerComparison, parting: Parting, is_steady: bool) -> None:
        compiled = self.state.last_run
        if COMPILED in compiled.summary.work_kinds and has_float32s_results(
            compiled.layers, parting, self.base.layers, self.wide
        ):  # a compiler keeps the values within one kernel in float32
            note = "That is so only with torch.compile off. Compiled, its results are float32's."
            self.state = self.state.with_note(note)
            return
        self._trace_with(suspects=())
        machine = self.state.machine_of(None)
        fixer = PrecisionFixer(self.runs, machine, self.base, self.wide, comparison, parting, is_steady)
        try:
            fixer.fix()
        finally:
            if fixer.is_dtypes_fault:
                is_uncompiled = self.base.change.switches != self.state.last_run.change.switches
                needs_off = self.state.needs_compilation_off or (is_uncompiled and bool(fixer.fault.change))
                self.state = replace(self.state.with_fault(fixer.fault), needs_compilation_off=needs_off)
                self.found = replace(self.found, with_fix=fixer.with_fix)
        if fixer.float32_differs:
            self._add_gap("it parts from float32, but a second run in float32 failed or gave other results")
        elif comparison.fault and not fixer.is_dtypes_fault:
            self.state = self.state.with_note(
                "The dtype is not blamed for that: the results are not far from float32's, and came no "
                "nearer with that part in float32."
            )


def _is_steady(repeat: LayerComparison, against_float32: LayerComparison, parting: Parting) -> bool:
    """Return whether the repeat has given the same as the first run, where that has parted from float32."""
    differences = {compared.place: compared.difference for compared in repeat.tensors}
    return all(differences.get(place, 2) <= min(2, apart) / 10 for place, apart in parting.results.items())


def compare_whole_runs(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """Compare a program that runs to its end with other runs, and fix a dtype that is too coarse.

    If one of its runs shows a wrong call, that becomes the last run, for the usual steps to fix.
    """
    whole_runs = _WholeRuns(investigator, state)
    investigator.state_now = lambda: whole_runs.state_now
    run = state.last_run
    if not run.culprits and run.end.failure in ("", "wrong"):
        whole_runs.compare()
    return whole_runs.state_now
