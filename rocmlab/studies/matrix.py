"""The batch norm matrix: upstream's 60 tests, each with upstream's verdict and each side's backend and error.

A test sets two sides against each other: the tested one, and a reference. rocmlab also judges both against
float64. On ROCm the tests are crossed with the NHWC variables, which no other build reads.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rocmlab.engine.plan import expand
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, tally
from rocmlab.model.result import Result
from rocmlab.model.status import status_of
from rocmlab.ops.batchnorm.matrix import SIDES, TESTS
from rocmlab.studies.document_parts import (
    kernel_table,
    study_document,
    variables_of,
)
from rocmlab.studies.recipe import Recipe
from rocmlab.studies.reported_figures import reported_figures
from rocmlab.views.blocks import Badge, Block, Inline, Table, titled
from rocmlab.views.document import Document
from rocmlab.views.labels import verdict_badge
from rocmlab.views.phrases import count
from rocmlab.views.remarks import remarks_on

OP = "batchnorm_matrix"
VARIABLES = ("PYTORCH_MIOPEN_SUGGEST_NHWC", "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM")


def plan(machine: Machine, quick: bool) -> list[Case]:
    """Return every test, or if `quick` only those of training.

    Inference's tensors are thousands of times larger.
    """
    return expand(OP, {"test": [name for name, test in TESTS.items() if test.training or not quick]})


# The document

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


def document(run: RunRecord) -> Document:
    """Return a table of the tests for each setting of the variables. Equal tables are shown once."""
    rows_by_setting = defaultdict(list)
    for result in run.results:
        rows_by_setting[variables_of(result)].append(_row(result, run.machine_of(result).kind))
    settings_by_rows = defaultdict(list)
    for setting, rows in rows_by_setting.items():
        settings_by_rows[tuple(rows)].append(setting)
    blocks: list[Block] = []
    for shared_rows, settings in settings_by_rows.items():
        caption = _CAPTION
        if any(settings):
            caption += f" Under {'; or '.join(settings)}."
        blocks.append(titled("", Table(_COLUMNS, shared_rows), caption=caption))
    blocks.append(kernel_table(run.results))
    return study_document(run, _headline(run.results, len(rows_by_setting)), list(_remarks(run)), blocks)


def _upstream_verdict(result: Result) -> bool | None:
    """Return whether upstream's own test would pass, or None if the case never reached its comparisons."""
    return next((check.passed for check in result.checks if check.name == "upstream"), None)


def _is_vacuous(result: Result) -> bool:
    """Return whether both sides ran the same kernel, so that their agreement proves nothing."""
    return bool(result.details.get("vacuous"))


def _side_at_fault(result: Result) -> str:
    return _AT_FAULT.get(result.details.get("guilty", ""), "")


def _row(result: Result, machine_kind: str) -> tuple[Inline, ...]:
    name, passes = str(result.case["test"]), _upstream_verdict(result)
    notes = []
    if machine_kind in reported_figures().matrix.skipped.get(name, ()):
        notes.append("skipped upstream")
    if passes is None:
        return name, verdict_badge(result), result.backend, "", "", "", "; ".join((result.message, *notes))
    if result.is_finding:
        notes.append(_side_at_fault(result))
    if result.is_minor:
        notes.append("minor")
    if _is_vacuous(result):
        notes.append("same kernel on both sides")
    if any(kernel.converts for kernel in result.kernels):
        notes.append("converts layout")
    upstream = Badge("pass", "good") if passes else Badge("FAIL", "bad")
    tested_error, reference_error = (_error_cell(result, side) for side in SIDES)
    reference_backend = result.details.get("reference_backend", "")
    return name, upstream, result.backend, tested_error, reference_backend, reference_error, "; ".join(notes)


def _error_cell(result: Result, side: str) -> Inline:
    """Return one side's worst error over its budget, as a badge if that side is wrong."""
    checks = [check for check in result.checks if check.name.startswith(f"{side} ")]
    ratio = max((check.ratio for check in checks if check.ratio is not None), default=0)
    if all(check.passed for check in checks):
        return f"{ratio:.2f}"
    return Badge(f"{ratio:.3g}" if ratio > 1 else "wrong", "minor" if result.is_minor else "bad")


def _headline(results: Sequence[Result], setting_count: int) -> str:
    tests = count(len(results), "test")
    if setting_count > 1:
        tests += f" ({setting_count} settings of the variables)"
    caveat = ""
    if vacuous := sum(map(_is_vacuous, results)):
        caveat = f"{vacuous} of the comparisons prove nothing: they set a kernel against itself."
    if all(result.verdict == "pass" for result in results):
        return f"{caveat} All {tests} pass, with both sides within rounding of float64.".strip()

    sentences = []
    if status_of(results).minor:
        sentences.append("Nothing serious was found.")
    sentences.append(f"{tests}: {tally(results)}.")
    if faults := Counter(_side_at_fault(result) for result in results if _upstream_verdict(result) is False):
        sides = ", ".join(f"in {number} {fault}" for fault, number in faults.most_common())
        sentences.append(f"Upstream's comparison fails in {faults.total()}: {sides}.")
    if unnoticed := [result for result in results if result.is_finding and _upstream_verdict(result)]:
        sentences.append(f"In {len(unnoticed)} it passes although a side is wrong against float64.")
    return " ".join((*sentences, caveat)).strip()


def _remarks(run: RunRecord) -> Iterator[str]:
    if any(map(_is_vacuous, run.results)):
        why = "no GPU is in use" if run.machine.kind == "cpu" else "both sides took the same backend"
        yield f"Those comparisons prove nothing because {why}. Their errors against float64 still count."
    on_gpu = [result for result in run.results if run.machine_of(result).kind != "cpu"]
    if fallen_back := [result for result in on_gpu if result.backend == "native"]:
        shared = set.intersection(*(_tested_settings(str(result.case["test"])) for result in fallen_back))
        in_common = f" (all {', '.join(sorted(shared))})" if shared else ""
        yield f"In {len(fallen_back)}{in_common} the tested side silently ran as native."
    if run.machine.kind != "rocm" and not any(result.case.env for result in run.results):
        yield "Only ROCm reads the two NHWC variables, so the matrix was not crossed with them."
    yield from remarks_on(run)


def _tested_settings(test: str) -> set[str]:
    """Return the words of an upstream test's name that describe its tested side.

    For test_batchnorm_2D_train_NCHW_vs_cpu_float32 they are 2D, train, NCHW and float32.
    """
    tested, _, _ = test.partition("_vs_")
    return {*tested.split("_")[2:], test.split("_")[-1]}


RECIPE = Recipe("batch norm matrix", (OP,), plan, document, timed_on=("cuda", "rocm"), variables=VARIABLES)
