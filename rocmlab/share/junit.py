"""A run as JUnit XML, for a CI system to list."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from rocmlab.model.case import format_setting, format_value
from rocmlab.model.codec import encode
from rocmlab.model.ending import Ending
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.model.status import status_of
from rocmlab.ops import operators
from rocmlab.views.program_figures import program_facts, wall_seconds
from rocmlab.views.redaction import redactor_for, without_control_codes

_TAGS = {  # the element that a test gets for each verdict; a pass gets none
    "wrong": "failure",
    "error": "error",
    "crash": "error",
    "timeout": "error",
    "unsupported": "skipped",
}
_MAIN_AXES = ("shape", "dtype", "layout", "mode", "values")

_Cleaner = Callable[[str], str]  # makes any text fit for the file


def junit_xml(run: RunRecord, *, redact: bool = True, fail_on: str = "any") -> str:
    """Return a run as XML: a suite for each machine, and a test for each case, whose time is of one call."""
    redactor = redactor_for(run) if redact else None

    def clean(text: str) -> str:
        return without_control_codes(text) if redactor is None else redactor(without_control_codes(text))

    by_machine = defaultdict(list)
    for result in run.results:
        by_machine[run.machine_of(result).name].append(result)
    root = Element("testsuites", {"name": "rocmlab", **_totals(run.results, fail_on)})
    for index, machine in enumerate(run.machines):
        results = by_machine.pop(machine.name, [])
        suite_name = clean(f"rocmlab.{machine.name}")
        suite = SubElement(root, "testsuite", {"name": suite_name, **_totals(results, fail_on)})
        if stamp := re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", run.created):
            suite.set("timestamp", stamp[0])  # the schema has no time zone
        _add_properties(suite, machine, clean)
        _add_tests(suite, results, clean, fail_on)
        if run.overall_status.gaps and index == 0:
            _add_incompleteness(root, suite, run.overall_status.complaint)
        if run.notes:
            SubElement(suite, "system-out").text = clean("\n".join(run.notes))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add_properties(suite: Element, machine: Machine, clean: _Cleaner) -> None:
    """Describe the machine and its variables."""
    properties = SubElement(suite, "properties")
    traits = encode(machine)
    variables = traits.pop("env")
    for name, value in {**variables, **traits}.items():
        if value not in (None, ""):
            # They are cleaned together, since a secret is known by its name.
            clean_name, _, clean_value = clean(f"{name}={value}").partition("=")
            SubElement(properties, "property", name=clean_name, value=clean_value)


def _add_tests(suite: Element, results: Sequence[Result], clean: _Cleaner, fail_on: str) -> None:
    uses: Counter[str] = Counter()
    for result in results:
        name = clean(_test_name(result))
        uses[name] += 1
        if uses[name] > 1:
            name += f" #{uses[name]}"
        group = clean(f"{suite.get('name')}.{result.case.op}")
        test = SubElement(suite, "testcase", classname=group, name=name, time=_total_time([result]))
        if tag := _tag_of(result, fail_on):
            problem = SubElement(test, tag, message=clean(_message(result)), type=result.verdict)
            problem.text = clean(_explanation(result))
        elif result.is_minor:
            SubElement(test, "system-out").text = clean(_explanation(result))
        if stdout := Ending.of(result).stdout:
            SubElement(test, "system-out").text = clean(stdout)
        if result.log:
            SubElement(test, "system-err").text = clean(result.log)


def _add_incompleteness(root: Element, suite: Element, complaint: str) -> None:
    """Add a failing test that says that the run is incomplete, since a CI system sees only tests."""
    test = SubElement(suite, "testcase", classname="rocmlab", name="the run is complete", time="0")
    SubElement(test, "error", message=complaint, type="incomplete").text = complaint
    for element in (root, suite):
        for total in ("tests", "errors"):
            element.set(total, str(int(element.attrib[total]) + 1))


def _test_name(result: Result) -> str:
    """Return a name made of the main settings, and of the others where they are not the default.

    It does not depend on the run's other cases, so that CI can follow a test from one build to the next.
    """
    case = result.case
    op = operators().get(case.op)
    defaults = {axis.name: format_value(axis.default) for axis in op.axes} if op else {}
    words = []
    for name, value in case.settings.items():
        if name == "op" and case.is_script:
            continue
        if name in _MAIN_AXES or defaults.get(name) != value:
            words.append(format_setting(name, value))
    return " ".join(words)


def _tag_of(result: Result, fail_on: str) -> str | None:
    """Return the element that marks a result's test, or None if it passes. A finding may be let pass."""
    if result.is_finding and not status_of([result]).exit_status(fail_on):
        return None
    return _TAGS.get(result.verdict)


def _totals(results: Sequence[Result], fail_on: str) -> dict[str, str]:
    """Return the attributes that sum up a suite."""
    tags = Counter(_tag_of(result, fail_on) for result in results)
    return {
        "tests": str(len(results)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "skipped": str(tags["skipped"]),
        "time": _total_time(results),
    }


def _total_time(results: Sequence[Result]) -> str:
    """Return the seconds that one call of each takes."""
    return f"{sum(map(_call_us, results)) / 1e6:.6f}"


def _call_us(result: Result) -> float:
    """Return the median time, or else that of the first call, or else that of the program."""
    if result.latency:
        return result.latency.median_us
    return result.first_us or 1e6 * (wall_seconds(result) or 0)


def _message(result: Result) -> str:
    return result.message if result.shown == result.verdict else f"{result.shown}: {result.message}"


def _explanation(result: Result) -> str:
    """Return all that is known of why a result did not pass, one fact a line."""
    lines = [_message(result)]
    if result.known:
        lines += [f"{result.known.title}: {result.known}", *result.known.sources]
    for check in result.checks:
        if not check.passed:
            size = (
                check.note if check.ratio is None else f"error {check.error:.3g}, budget {check.budget:.3g}"
            )
            lines.append(f"{check.name}: {size}")
    if result.case.is_script:
        lines += program_facts(result)
    elif result.backend:
        lines.append(f"backend: {result.backend}")
    lines += result.notes
    lines += [f"Ran before it: {case.label()}" for case in result.depends_on]
    return "\n".join(lines)
