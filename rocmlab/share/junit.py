"""A run as JUnit XML, for a CI system to list."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from rocmlab.model.case import phrase, show
from rocmlab.model.codec import encode
from rocmlab.model.ending import Ending
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.model.state import standing_of
from rocmlab.ops import operators
from rocmlab.privacy.redact import Redactor
from rocmlab.views import program
from rocmlab.views.sharing import plain, redactor_for

_ELEMENTS = {
    "wrong": "failure",
    **dict.fromkeys(("error", "crash", "timeout"), "error"),
    "unsupported": "skipped",
}
_MAIN_AXES = ("shape", "dtype", "layout", "mode", "values")


def _name(result: Result) -> str:
    """Independent of the run's other cases, so that CI can follow a test from one build to the next."""
    op = operators().get(result.case.op)
    defaults = {axis.name: show(axis.default) for axis in op.axes} if op else {}
    return " ".join(
        phrase(name, value)
        for name, value in result.case.settings.items()
        if (name in _MAIN_AXES or defaults.get(name) != value)
        and not (name == "op" and result.case.is_script)
    )


def _seconds(results: Sequence[Result]) -> str:
    each = (
        r.latency.median_us if r.latency else r.first_us or 1e6 * (program.seconds(r) or 0) for r in results
    )
    return f"{sum(each) / 1e6:.6f}"


def _element(result: Result, fail_on: str) -> str | None:
    excused = result.is_finding and not standing_of([result]).exit_status(fail_on)
    return None if excused else _ELEMENTS.get(result.verdict)


def _message(result: Result) -> str:
    return result.message if result.shown == result.verdict else f"{result.shown}: {result.message}"


def _totals(results: Sequence[Result], fail_on: str) -> dict[str, str]:
    kinds = Counter(_element(result, fail_on) for result in results)
    counts = {"failures": kinds["failure"], "errors": kinds["error"], "skipped": kinds["skipped"]}
    return {"tests": str(len(results)), **{k: str(n) for k, n in counts.items()}, "time": _seconds(results)}


def _explanation(result: Result) -> str:
    checks = (
        f"{check.name}: "
        + (check.note if check.ratio is None else f"error {check.error:.3g}, budget {check.budget:.3g}")
        for check in result.checks
        if not check.passed
    )
    earlier = (f"Ran before it: {case.label()}" for case in result.depends_on)
    backend = [f"backend: {result.backend}"] if result.backend else []
    known = [f"{result.known.title}: {result.known}", *result.known.sources] if result.known else []
    facts = program.facts(result) if result.case.is_script else backend
    return "\n".join((_message(result), *known, *checks, *facts, *result.notes, *earlier))


def _add_cases(suite: Element, results: Sequence[Result], clean: Callable[[str], str], fail_on: str) -> None:
    seen: Counter[str] = Counter()
    for result in results:
        name = clean(_name(result))
        seen[name] += 1
        if seen[name] > 1:
            name += f" #{seen[name]}"
        group = clean(f"{suite.get('name')}.{result.case.op}")
        case = SubElement(suite, "testcase", classname=group, name=name, time=_seconds([result]))
        if tag := _element(result, fail_on):
            outcome = SubElement(case, tag, message=clean(_message(result)), type=result.verdict)
            outcome.text = clean(_explanation(result))
        elif result.is_minor:
            SubElement(case, "system-out").text = clean(_explanation(result))
        if stdout := Ending.of(result).stdout:
            SubElement(case, "system-out").text = clean(stdout)
        if result.log:
            SubElement(case, "system-err").text = clean(result.log)


def _add_gaps(root: Element, suite: Element, complaint: str) -> None:
    """A CI system sees only tests, so the run's being incomplete is one."""
    case = SubElement(suite, "testcase", classname="rocmlab", name="the run is complete", time="0")
    SubElement(case, "error", message=complaint, type="incomplete").text = complaint
    for element in (root, suite):
        for total in ("tests", "errors"):
            element.set(total, str(int(element.attrib[total]) + 1))


def junit_xml(run: RunRecord, *, redact: bool = True, fail_on: str = "any") -> str:
    """A suite for each machine, and a test for each case, whose time is that of one call."""
    hide: Redactor | type[str] = redactor_for(run) if redact else str
    root = Element("testsuites", {"name": "rocmlab", **_totals(run.results, fail_on)})

    def clean(text: str) -> str:
        return hide(plain(text))

    by_machine = defaultdict(list)
    for result in run.results:
        by_machine[run.machine_of(result).name].append(result)
    for machine in run.machines:
        results = by_machine.pop(machine.name, [])
        suite = SubElement(
            root, "testsuite", {"name": clean(f"rocmlab.{machine.name}"), **_totals(results, fail_on)}
        )
        if stamp := re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", run.created):
            suite.set("timestamp", stamp[0])  # the schema has no time zone
        properties = SubElement(suite, "properties")
        traits = encode(machine)
        for name, value in {**traits.pop("env"), **traits}.items():
            if value not in (None, ""):
                key, _, setting = clean(f"{name}={value}").partition("=")
                SubElement(properties, "property", name=key, value=setting)
        _add_cases(suite, results, clean, fail_on)
        if run.standing.gaps and len(root) == 1:
            _add_gaps(root, suite, run.standing.complaint)
        if run.notes:
            SubElement(suite, "system-out").text = clean("\n".join(run.notes))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
