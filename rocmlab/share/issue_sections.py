"""The parts of an issue about one result. Each is a list of Markdown blocks, of which some may be empty."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from rocmlab.diagnosis.dispatch import surprise
from rocmlab.investigation.analysis.logs import diagnosis_of
from rocmlab.investigation.evidence import Evidence
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.search.result import SearchResult
from rocmlab.knowledge.switches import switch_grid
from rocmlab.model.case import phrase
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, name_of, settings
from rocmlab.model.result import Result
from rocmlab.views import program, summary, workaround
from rocmlab.views import program_search as mending
from rocmlab.views.markdown import Markdown, folded
from rocmlab.views.result import links

# Characters, before any shortening to fit GitHub's limit.
LOG, OUTPUT, VERSIONS, SNIPPET = 30_000, 3_000, 12_000, 4_000
LONGEST_SCRIPT = 16_000  # a script is whole or absent, since a cut one does not run
MOST_ROWS, MOST_NOTES, MOST_CAUSES = 16, 6, 3
_JUDGE = (
    "The reference is not another kernel: it is the operator's definition in float64, on the CPU, from the "
    "same rounded inputs. The budget is what rounding can explain, given the dtype, the length of each sum "
    "and the input's conditioning. An error above it is therefore in torch's result."
)
_JUDGE_OF_ANY_CALL = (
    "The reference is the same operator in float64, on contiguous CPU copies of the same rounded inputs. "
    "The budget is what rounding can explain, given the dtype and the input's conditioning."
)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _worst(result: Result) -> str:
    return "" if result.ratio is None else f"{result.ratio:.2g}"


def environment(md: Markdown, machine: Machine) -> str:
    """In the words of collect_env, where it has them."""
    lines = {
        "PyTorch version": machine.torch,
        "PyTorch commit": machine.torch_commit,
        "CUDA used to build PyTorch": machine.cuda,
        "ROCM used to build PyTorch": machine.hip,
        "OS": machine.os,
        "Python version": machine.python,
        "Python executable": machine.executable,
        "Device": f"{machine.device_name} ({machine.arch})" if machine.arch else machine.device_name,
        "Kernels from": machine.vendor_library,
        "Built with MAGMA": machine.kind != "cpu" and ("yes" if machine.magma else "no"),
        "Threads": machine.threads,
    }
    known = [f"{name}: {value}" for name, value in lines.items() if value]
    return md.block("\n".join([*known, *(f"{k}={v}" for k, v in machine.env.items())]), OUTPUT)


@dataclass(frozen=True)
class Sections:
    md: Markdown
    run: RunRecord
    result: Result
    evidence: Evidence

    @property
    def machine(self) -> Machine:
        return self.run.machine_of(self.result)

    def finding(self) -> list[str]:
        md, result, evidence = self.md, self.result, self.evidence
        backend = f", backend {result.backend}" if result.backend else ""
        said = f": {md.code(result.message)}" if result.message else "."
        notes = [f"It is over its budget, but by {summary.MINOR}."] if result.is_minor else []
        if known := result.known:
            threads = "".join(f" {url}" for url in links(known)[:MOST_NOTES])
            notes.append(f"This fault is {known}: {summary.sentence(known.title)}{threads}")
        notes += [*result.notes[:MOST_NOTES], *filter(None, [surprise(result, self.machine)])]
        if result.case.is_script:
            notes += [f"The program: {', '.join(program.facts(result))}.", *program.idle_notes(result)]
        verdict = "wrong, minor" if result.is_minor else result.shown
        if result.depends_on:
            notes.append(f"It fails only after earlier cases, such as {result.depends_on[-1].label()}.")
        if len(self.run.results) + self.run.missing > 1:
            notes.append(f"In the whole sweep: {summary.verdict(self.run)}")
        notes += self.run.notes[:MOST_NOTES]
        if evidence.not_run:
            notes.append(f"Nothing was run again for this report: {evidence.not_run.rstrip('.')}.")
        if evidence.ran_on:
            notes.append(f"The script and the workarounds were run elsewhere: on {evidence.ran_on}.")
        axes = "\n".join(f"{name}: {value}" for name, value in result.case.settings.items())
        return [
            f"{md.code(result.case.label())} {md.text(f'on {self.machine}{backend}.')}",
            f"Verdict **{verdict}**{said}",
            md.bullets(notes),
            folded("Every setting of the case", md.block(axes, OUTPUT)),
        ]

    def script(self) -> list[str]:
        md, script = self.md, self.evidence.script
        if self.result.case.is_script:
            return self._command()
        if script is None:
            return [md.text(f"There is no script: {self.evidence.no_script.rstrip('.')}.")]
        block = md.block(script.source, language="python")
        if len(block.encode()) > LONGEST_SCRIPT:
            return ["The script is too long for an issue. `rocmlab script` prints it, to attach as a file."]
        if script.status is None:
            tried = "**It was not run** for this report."
        elif script.reproduced:
            tried = "It was run for this report, and showed the fault:"
        else:
            tried = f"It was run for this report, exited {script.status}, and **did not show the fault**:"
        saved = (
            ["It loads saved tensors, which must be attached and lie beside it."]
            if self.result.case.get("data")
            else []
        )
        return [
            f"This script needs only torch, and exits 1 while the fault is there. {tried}",
            block,
            md.block(script.output, OUTPUT) if script.output.strip() else "",
            md.bullets((*script.notes, *saved)),
        ]

    def _command(self) -> list[str]:
        case, blocks = self.result.case, []
        with suppress(LabError):  # a run file may name any switch
            switches = {
                name: words[0]
                for name, words in switch_grid({n: [w] for n, w in case.switches.items()}).items()
            }
            snippet = Change(env=case.env, switches=switches).snippet(self.result.details.get("held") is True)
            blocks = (
                ["It ran with these in force:", self.md.block(snippet, language="python")] if snippet else []
            )
        command = " ".join(str(case[name]) for name in ("script", "args") if name in case.axes)
        return [f"Run {self.md.code(command)}. The program is not part of this report: attach it.", *blocks]

    def _neighbours(self) -> list[list[str]]:
        """The run's passing cases that differ from this one in a single setting."""
        own, rows = settings(self.result), []
        for other in self.run.results if self.result.verdict != "pass" else ():
            if name_of(other.case) != name_of(self.result.case):
                continue
            theirs = settings(other) if other.verdict == "pass" else own
            apart = [name for name in {**own, **theirs} if own.get(name) != theirs.get(name)]
            if len(apart) == 1:
                figures = other.backend, _worst(other)
                if other.case.is_script:
                    figures = str(Ending.of(other).runs), program.wall(other)
                rows.append([phrase(apart[0], theirs.get(apart[0], "default")), *figures])
        return rows[:MOST_ROWS]

    def proof(self) -> list[str]:
        md, checks = self.md, sorted(self.result.checks, key=lambda check: check.passed)[:MOST_ROWS]
        rows = [
            [
                c.name,
                "pass" if c.passed else "minor" if c.minor else "FAIL",
                _number(c.error),
                _number(c.budget),
                c.note,
            ]
            for c in checks
        ]
        judge = _JUDGE_OF_ANY_CALL if "function" in self.result.case.axes else _JUDGE
        heading = "#### What was checked" if self.result.case.is_script else "#### Which side is wrong"
        columns = ("runs", "wall time") if self.result.case.is_script else ("backend", "worst error / budget")
        neighbours = md.table(("with only this changed", *columns), self._neighbours())
        return [
            heading if rows or neighbours else "",
            judge if any(check.ratio is not None for check in checks) else "",
            md.table(("check", "verdict", "error", "budget", "note"), rows),
            *(("These pass in the same sweep:", neighbours) if neighbours else ()),
        ]

    def log(self) -> list[str]:
        if self.result.case.is_script:
            streams = {
                "Standard error": (self.result.log, LOG),
                "Standard output": (Ending.of(self.result).stdout, OUTPUT),
            }
            return [
                b
                for name, kept in streams.items()
                if kept[0].strip()
                for b in (f"#### {name}", self.md.block(*kept))
            ]
        if not self.result.log.strip():
            return []
        return [
            "#### Log",
            "All that the process printed during the case:",
            self.md.block(self.result.log, LOG),
        ]

    def diagnosis(self) -> list[str]:
        found = diagnosis_of(self.result, self.machine)
        blocks = ["#### Diagnosis"] if found else []
        for cause in found.findings[:MOST_CAUSES] if found else ():
            title = f"The log matches a known failure, with {cause.confidence} confidence: {cause.title}."
            fixes = (f"Reported fix ({fix.status}): {fix.text}" for fix in cause.fixes[:MOST_CAUSES])
            blocks += [
                self.md.text(f"{title} {cause.cause} {cause.fixed_in}".replace("`", "")),
                self.md.block("\n".join(cause.evidence), OUTPUT) if cause.evidence else "",
                self.md.bullets(fix.replace("`", "") for fix in fixes),
            ]
        return blocks

    def workarounds(self) -> list[str]:
        md, found = self.md, self.evidence.search
        if found and found.case.is_script:
            return self._mending(found)
        if found is None:
            return ["#### Workarounds tried", "None was tried."]
        rows = [
            *(
                [w.change, "works", f"{workaround.cost(w)}. {workaround.reach(found, w)}".removesuffix(". ")]
                for w in found.workarounds
            ),
            *([w.change, w.verdict, workaround.reason(w)] for w in found.failed),
        ]
        return [
            "#### Workarounds tried",
            md.text(workaround.headline(found)),
            md.bullets(found.notes[:MOST_NOTES]),
            md.table(("change", "outcome", "cost, or what went wrong"), rows[:MOST_ROWS]),
            *(
                folded("The first one", md.block(w.snippet, language="python"))
                for w in found.workarounds[:1]
                if len(w.snippet) <= SNIPPET
            ),
        ]

    def _mending(self, found: SearchResult) -> list[str]:
        md, offered = self.md, found.offered
        rows = [[tried.label, tried.result.shown, mending.reason(tried)] for tried in found.failed]
        rows += [[tried.label, "not tested", tried.result.message] for tried in found.untested]
        return [
            "#### Workarounds tried",
            md.text(" ".join((mending.headline(found), *(tried.evidence for tried in offered)))),
            md.bullets(mending.remarks(found)[:MOST_NOTES]),
            *(
                md.block(tried.snippet, language="python")
                for tried in offered
                if 0 < len(tried.snippet) <= SNIPPET
            ),
            md.table(("setting", "outcome", "what happened"), rows[:MOST_ROWS]),
        ]

    def versions(self) -> list[str]:
        collected = self.evidence.collect_env
        return [
            environment(self.md, self.machine),
            folded("Output of collect_env", self.md.block(collected, VERSIONS))
            if collected
            else "These are from the run's record; `python -m torch.utils.collect_env` was not run there.",
        ]
