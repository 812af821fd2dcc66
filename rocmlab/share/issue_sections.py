"""The sections of an issue about one result, as blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rocmlab.diagnosis.prediction import difference_from_prediction
from rocmlab.investigation.analysis.logs import diagnosis_of
from rocmlab.investigation.finding.evidence import Evidence
from rocmlab.investigation.program.change import Change
from rocmlab.knowledge.switches import switch_grid
from rocmlab.model.case import format_setting
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, name_of, settings
from rocmlab.model.result import Check, Result
from rocmlab.views.blocks import (
    Block,
    Bullets,
    CodeBox,
    Folded,
    Inline,
    Log,
    Paragraph,
    Section,
    Table,
    monospace,
    verbatim,
)
from rocmlab.views.call_search import call_search_document
from rocmlab.views.diagnosis import causes_for_issue
from rocmlab.views.headlines import MINOR, run_headline
from rocmlab.views.phrases import as_sentence
from rocmlab.views.program_figures import program_facts, wall_time
from rocmlab.views.program_search import program_search_document
from rocmlab.views.remarks import idle_switch_notes
from rocmlab.views.result import every_setting, source_urls
from rocmlab.views.script import script_document

# Characters, before any shortening to fit GitHub's limit.
LONGEST_LOG, LONGEST_OUTPUT, LONGEST_VERSIONS = 30_000, 3_000, 12_000
MOST_NOTES = 6
_JUDGE = (
    "The reference is not another kernel: it is the operator's definition in float64, on the CPU, from the "
    "same rounded inputs. The budget is what rounding can explain, given the dtype, the length of each sum "
    "and the input's conditioning. An error above it is therefore in torch's result."
)
_JUDGE_OF_ANY_CALL = (
    "The reference is the same operator in float64, on contiguous CPU copies of the same rounded inputs. "
    "The budget is what rounding can explain, given the dtype and the input's conditioning."
)


def environment(machine: Machine) -> Log:
    """Return what a run recorded of its machine, in the words of collect_env where it has them."""
    facts = {
        "PyTorch version": machine.torch,
        "PyTorch commit": machine.torch_commit,
        "CUDA used to build PyTorch": machine.cuda,
        "ROCM used to build PyTorch": machine.hip,
        "OS": machine.os,
        "Python version": machine.python,
        "Python executable": machine.executable,
        "Device": f"{machine.device_name} ({machine.arch})" if machine.arch else machine.device_name,
        "Kernels from": machine.vendor_library,
    }
    if machine.kind != "cpu":
        facts["Built with MAGMA"] = "yes" if machine.magma else "no"
    if machine.threads:
        facts["Threads"] = str(machine.threads)
    lines = [f"{name}: {value}" for name, value in facts.items() if value]
    lines += [f"{name}={value}" for name, value in machine.env.items()]
    return Log("\n".join(lines), most_characters=LONGEST_OUTPUT)


@dataclass(frozen=True)
class IssueSections:
    """What an issue says of one result. Each public method returns one section."""

    run: RunRecord
    result: Result
    evidence: Evidence

    @property
    def machine(self) -> Machine:
        return self.run.machine_of(self.result)

    def finding(self) -> list[Block]:
        """Return the case, its verdict, and the notes on it."""
        result = self.result
        backend = f", backend {result.backend}" if result.backend else ""
        verdict = "wrong, minor" if result.is_minor else result.shown
        message: Inline = (": ", monospace(result.message)) if result.message else "."
        return [
            Paragraph((monospace(result.case.label()), f" on {self.machine}{backend}.")),
            Paragraph((verbatim(f"Verdict **{verdict}**"), message)),
            Bullets([*self._notes_on_result(), *self._notes_on_run()]),
            Folded(
                "Every setting of the case", [Log(every_setting(result.case), most_characters=LONGEST_OUTPUT)]
            ),
        ]

    def reproduction(self) -> list[Block]:
        """Return the script that shows the fault, or for a program its command."""
        if self.result.case.is_script:
            return self._program_command()
        if self.evidence.script is None:
            return [Paragraph(f"There is no script: {self.evidence.no_script.rstrip('.')}.")]
        return list(script_document(self.evidence.script).blocks)

    def proof(self) -> list[Block]:
        """Return the checks, the failed ones first, and the passing cases next to this one."""
        case, checks = self.result.case, self.result.checks
        blocks: list[Block] = []
        is_operator = "work" not in self.result.details  # the notes of other work say how it was judged
        if is_operator and any(check.ratio is not None for check in checks):
            blocks.append(Paragraph(verbatim(_JUDGE_OF_ANY_CALL if "function" in case.axes else _JUDGE)))
        blocks.append(check_table(checks))
        if neighbours := list(self._passing_neighbours()):
            figures = ("runs", "wall time") if case.is_script else ("backend", "worst error / budget")
            blocks.append(Paragraph(verbatim("These pass in the same sweep:")))
            blocks.append(Table(("with only this changed", *figures), neighbours))
        return [Section("What was checked" if case.is_script else "Which side is wrong", blocks)]

    def log(self) -> list[Block]:
        log = Log(self.result.log, most_characters=LONGEST_LOG)
        if self.result.case.is_script:
            stdout = Log(Ending.of(self.result).stdout, most_characters=LONGEST_OUTPUT)
            return [Section("Standard error", [log]), Section("Standard output", [stdout])]
        if not self.result.log.strip():
            return []
        return [Section("Log", [Paragraph(verbatim("All that the process printed during the case:")), log])]

    def diagnosis(self) -> list[Block]:
        diagnosis = diagnosis_of(self.result, self.machine)
        return [causes_for_issue(diagnosis)] if diagnosis else []

    def workarounds(self) -> list[Block]:
        search = self.evidence.search
        if search is None:
            return [Section("Workarounds tried", [Paragraph("None was tried.")])]
        document = program_search_document(search) if search.case.is_script else call_search_document(search)
        return [Section("Workarounds tried", document.blocks)]

    def versions(self) -> list[Block]:
        if collected := self.evidence.collect_env:
            output = Log(collected, most_characters=LONGEST_VERSIONS)
            return [environment(self.machine), Folded(verbatim("Output of collect_env"), [output])]
        origin = "These are from the run's record; `python -m torch.utils.collect_env` was not run there."
        return [environment(self.machine), Paragraph(verbatim(origin))]

    def _notes_on_result(self) -> Iterator[str]:
        result = self.result
        if result.is_minor:
            yield f"It is over its budget, but by {MINOR}."
        if known := result.known:
            threads = "".join(f" {url}" for url in source_urls(known)[:MOST_NOTES])
            yield f"This fault is {known}: {as_sentence(known.title)}{threads}"
        yield from result.notes[:MOST_NOTES]
        if unexpected := difference_from_prediction(result, self.machine):
            yield unexpected
        if result.case.is_script:
            yield f"The program: {', '.join(program_facts(result))}."
            yield from idle_switch_notes(result)
        if result.depends_on:
            yield f"It fails only after earlier cases, such as {result.depends_on[-1].label()}."

    def _notes_on_run(self) -> Iterator[str]:
        if len(self.run.results) + self.run.missing > 1:
            yield f"In the whole sweep: {run_headline(self.run)}"
        yield from self.run.notes[:MOST_NOTES]
        yield from self.evidence.refusals
        if self.evidence.not_run:
            yield f"Nothing was run again for this report: {self.evidence.not_run.rstrip('.')}."
        if self.evidence.ran_on:
            yield f"The script and the workarounds were run elsewhere: on {self.evidence.ran_on}."

    def _program_command(self) -> list[Block]:
        case = self.result.case
        command = " ".join(str(case[name]) for name in ("script", "args") if name in case.axes)
        attach = verbatim(". The program is not part of this report: attach it.")
        blocks: list[Block] = [Paragraph(("Run ", monospace(command), attach))]
        if snippet := self._settings_as_python():
            blocks += [Paragraph("It ran with these in force:"), CodeBox(snippet, language="python")]
        return blocks

    def _settings_as_python(self) -> str:
        """Return the lines that apply a program's variables and switches, or nothing if one is unknown."""
        case = self.result.case
        try:
            grid = switch_grid({name: [word] for name, word in case.switches.items()})
            switches = {name: words[0] for name, words in grid.items()}
            return Change(env=case.env, switches=switches).snippet(bool(self.result.details.get("held")))
        except LabError:  # a run file may name any switch
            return ""

    def _passing_neighbours(self) -> Iterator[tuple[str, str, str]]:
        """Yield a row for each of the run's passing cases that differs from this one in a single setting."""
        if self.result.verdict == "pass":
            return
        ours = settings(self.result)
        for other in self.run.results:
            if other.verdict != "pass" or name_of(other.case) != name_of(self.result.case):
                continue
            theirs = settings(other)
            differing = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
            if len(differing) != 1:
                continue
            setting = format_setting(differing[0], theirs.get(differing[0], "default"))
            if other.case.is_script:
                yield setting, str(Ending.of(other).runs), wall_time(other)
            else:
                yield setting, other.backend, "" if other.ratio is None else f"{other.ratio:.2g}"


def check_table(checks: Sequence[Check]) -> Table:
    """Return a row for each check, the failed ones first."""
    rows = map(_check_row, sorted(checks, key=lambda check: check.passed))
    return Table(("check", "verdict", "error", "budget", "note"), list(rows))


def _check_row(check: Check) -> tuple[str, ...]:
    verdict = "pass"
    if not check.passed:
        verdict = "minor" if check.minor else "FAIL"
    figures = ("" if figure is None else f"{figure:.3g}" for figure in (check.error, check.budget))
    return check.name, verdict, *figures, check.note
