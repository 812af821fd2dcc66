"""The batch norm matrix: upstream's verdict, and beside it each side's backend and error."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rocmlab.model.record import RunRecord, tally
from rocmlab.model.result import Result
from rocmlab.model.state import standing_of
from rocmlab.studies.figures import figures
from rocmlab.studies.kernels import kernel_tables
from rocmlab.studies.matrix import side_errors, upstream_passes
from rocmlab.views import summary
from rocmlab.views.document import Badge, Cell, Sheet, Table, variables_of, verdict
from rocmlab.views.remarks import remarks_on

_COLUMNS = ("test", "upstream", "tested", "error", "reference", "error", "note")
_CAPTION = (
    "upstream: its comparisons at its tolerances. error: that side's worst error against float64, "
    "over what rounding explains; above 1 is wrong."
)
_AT_FAULT = {
    "tested": "the tested side is wrong",
    "reference": "the reference side is wrong",
    "both": "both sides are wrong",
    "neither": "both sides are within rounding",
}


def _fault(result: Result) -> str:
    return _AT_FAULT.get(str(result.details.get("guilty")), "")


def _row(result: Result, kind: str) -> list[Cell]:
    name, passes = str(result.case["test"]), upstream_passes(result)
    notes = ["skipped upstream"] if kind in figures().matrix.skipped.get(name, ()) else []
    if passes is None:
        return [name, verdict(result), result.backend, "", "", "", "; ".join((result.message, *notes))]
    tone = "minor" if result.is_minor else "bad"
    tested, reference = (
        f"{ratio or 0:.2f}" if right else Badge(f"{ratio:.3g}" if (ratio or 0) > 1 else "wrong", tone)
        for right, ratio in side_errors(result)
    )
    notes += [_fault(result)] if result.is_finding else []
    notes += ["minor"] if result.is_minor else []
    notes += ["same kernel on both sides"] if result.details.get("vacuous") else []
    notes += ["converts layout"] if any(kernel.converts for kernel in result.kernels) else []
    upstream = Badge("pass", "good") if passes else Badge("FAIL", "bad")
    other = str(result.details.get("reference_backend", ""))
    return [name, upstream, result.backend, tested, other, reference, "; ".join(notes)]


def _headline(results: Sequence[Result], settings: int) -> str:
    crossed = f" ({settings} settings of the variables)" if settings > 1 else ""
    tests = summary.count(len(results), "test") + crossed
    same = sum(bool(result.details.get("vacuous")) for result in results)
    caveat = f"{same} of the comparisons prove nothing: they set a kernel against itself." if same else ""
    if all(result.verdict == "pass" for result in results):
        return f"{caveat} All {tests} pass, with both sides within rounding of float64.".strip()
    failing = Counter(_fault(result) for result in results if upstream_passes(result) is False)
    hidden = sum(result.is_finding and bool(upstream_passes(result)) for result in results)
    sentences = ["Nothing serious was found."] if standing_of(results).minor else []
    sentences.append(f"{tests}: {tally(results)}.")
    if failing:
        sides = ", ".join(f"in {number} {fault}" for fault, number in failing.most_common())
        sentences.append(f"Upstream's comparison fails in {failing.total()}: {sides}.")
    if hidden:
        sentences.append(f"In {hidden} it passes although a side is wrong against float64.")
    return " ".join((*sentences, caveat)).strip()


def _remarks(run: RunRecord) -> Iterator[str]:
    if any(result.details.get("vacuous") for result in run.results):
        why = "no GPU is in use" if run.machine.kind == "cpu" else "both sides took the same backend"
        yield f"Those comparisons prove nothing because {why}. Their errors against float64 still count."
    fell = [r for r in run.results if r.backend == "native" and run.machine_of(r).kind != "cpu"]
    if fell:
        words = [str(result.case["test"]).split("_vs_") for result in fell]
        sets = [{*name[0].split("_")[2:], name[-1].split("_")[-1]} for name in words]
        shared = ", ".join(sorted(set.intersection(*sets)))
        yield f"In {len(fell)}{shared and f' (all {shared})'} the tested side silently ran as native."
    if run.machine.kind != "rocm" and not any(result.case.env for result in run.results):
        yield "Only ROCm reads the two NHWC variables, so the matrix was not crossed with them."
    yield from remarks_on(run)


def sheet(run: RunRecord) -> Sheet:
    """Settings of the variables that give the same table share it."""
    rows = defaultdict(list)
    for result in run.results:
        rows[variables_of(result)].append(tuple(_row(result, run.machine_of(result).kind)))
    alike = defaultdict(list)
    for setting, table in rows.items():
        alike[tuple(table)].append(setting)
    tables = [
        Table("", _COLUMNS, table, _CAPTION + (f" Under {'; or '.join(settings)}." if any(settings) else ""))
        for table, settings in alike.items()
    ]
    return Sheet(
        _headline(run.results, len(rows)), list(_remarks(run)), [*tables, *kernel_tables(run.results)]
    )
