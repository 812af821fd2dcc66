from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rocmlab.engine.plan import make_case
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import VERDICTS, Result
from rocmlab.share.junit import junit_xml

pytestmark = pytest.mark.quick

CASE = make_case("conv", {"groups": 2})


def parsed(*results, machines=None, **options):
    run = RunRecord(machines or (Machine(),), results, "2026-01-02T03:04:05+00:00")
    return ElementTree.fromstring(junit_xml(run, **options).encode())


def test_verdicts_counts_and_names():
    root = parsed(*(Result(CASE, verdict, message="why") for verdict in VERDICTS))
    cases = list(root.iter("testcase"))
    assert [[child.tag for child in case] for case in cases] == [
        [],
        ["failure"],
        *[["error"]] * 3,
        ["skipped"],
    ]
    for element in (root, root[0]):
        assert [element.get(count) for count in ("tests", "failures", "errors", "skipped")] == list("6131")
    assert cases[0].get("name") == "conv 8x32x28x28 float32 contiguous train normal groups=2"
    assert len({case.get("name") for case in cases}) == 6


def test_a_suite_for_each_machine():
    machines = (Machine("cuda:0"), Machine("cuda:1"))
    root = parsed(Result(CASE, "pass", machine="cuda:1"), machines=machines)
    assert {suite.get("name"): suite.get("tests") for suite in root} == {
        "rocmlab.cuda:0": "0",
        "rocmlab.cuda:1": "1",
    }


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.text(st.characters()))
@example("\x00\x1b[31m]]></failure><!-- &bad; \ud800\uffff")
def test_any_log_gives_valid_xml(text):
    root = parsed(
        Result(CASE, "error", message=text, log=f"<{text}>"), machines=(Machine(text, env={text: text}),)
    )
    assert root.find(".//system-err").text.startswith("<")


def test_redaction():
    result = Result(CASE, "error", message="zelda failed", log="\x1b[1m/home/zelda/x.py")
    machines = (Machine(executable="/home/zelda/bin/python"),)
    assert b"zelda" not in ElementTree.tostring(parsed(result, machines=machines))
    assert parsed(result, redact=False).find(".//system-err").text == "/home/zelda/x.py"
