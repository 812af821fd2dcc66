"""Whatever is cut, killed, cancelled or damaged, no output says pass unless every planned case passed."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import rocmlab
from rocmlab import LabError
from rocmlab.api.gate import FindingError
from rocmlab.api.results import Ranking, Run
from rocmlab.cli.main import build
from rocmlab.engine.plan import expand
from rocmlab.engine.runners import Runner, RunnerLost
from rocmlab.engine.saving import Output
from rocmlab.engine.stop import Stopped
from rocmlab.engine.sweep import sweep
from rocmlab.engine.workers import CaseOptions
from rocmlab.lab.panel.live_sweep import LiveSweep
from rocmlab.model.machine import Machine
from rocmlab.model.result import NOT_RUN
from rocmlab.share.issue_of_run import issue_markdown
from rocmlab.share.junit import junit_xml
from tests.impacts import result, run_of

APP = build()
FORMAT_1 = Path(__file__).with_name("engine") / "format1.jsonl"
SAYS_PASS = re.compile(r"(?i)\b(all \d+ (cases|tests) pass|the case passes)")


def command(*words):
    """Its exit status and what it printed."""
    ran = CliRunner().invoke(APP, list(map(str, words)))
    if isinstance(ran.exception, LabError):
        return 2, ran.output + str(ran.exception)
    assert ran.exception is None or isinstance(ran.exception, SystemExit), ran.exception
    return ran.exit_code, ran.output


def gated(outcome):
    try:
        rocmlab.gate(outcome, fail=True)
    except LabError as error:
        return 1 if isinstance(error, FindingError) else 2
    return 0


def opinions(run):
    """Whether each output reads as a pass."""
    views = {"run": run.view(), "ranking": Ranking.of(run).view()}
    texts = {name: view.headline for name, view in views.items()}
    texts["issue"] = issue_markdown(run, rerun=False)
    if run.results:
        study = rocmlab.hunt("batchnorm", run=run)
        views["study"], texts["study"] = study.view(), study.text
    return {
        "state": run.state == "pass",
        "gate": gated(run) == 0,
        "junit": not re.search("<(failure|error) ", junit_xml(run)),
        **{f"{name} banner": "rl-banner rl-good" in view.parts[0] for name, view in views.items()},
        **{f"{name} text": bool(SAYS_PASS.search(text)) for name, text in texts.items()},
    }


def runner(kinds, before):
    return Runner(Machine(), lambda case, options: before(case) or result(kinds[case["seed"]], case))


def damage(path, how, at, size):
    """Returns whether a result was touched."""
    whole = path.read_bytes()
    lines, start = whole.splitlines(keepends=True), int(at * (len(whole) - 1))
    line = 1 + int(at * (len(lines) - 2)) if lines[1:] else 0
    after = {
        "cut": whole[:start],
        "cut at a line": b"".join(lines[:line]),
        "lose a line": b"".join(lines[:line] + lines[line + 1 :]),
        "copy over a line": b"".join([*lines[:line], lines[line - 1], *lines[line + 1 :]]),
        "zeros": whole[:start] + b"\0" * size + whole[start + size :],
    }.get(how, whole)
    path.write_bytes(after)
    return {text.strip(b"\0\n") for text in after.splitlines()} != set(whole.splitlines())


@seed(12)
@settings(max_examples=100, deadline=None, database=None)
@given(
    kinds=st.lists(
        st.sampled_from(["pass"] * 12 + ["serious", "minor", "crash", "own"]), min_size=1, max_size=5
    ),
    event=st.sampled_from(["", "", "cancel", "cancel in flight", "kill", "interrupt", "lose the node"]),
    when=st.integers(0, 4),
    how=st.sampled_from(["", "", "cut", "cut at a line", "lose a line", "copy over a line", "zeros"]),
    at=st.sampled_from([step / 40 for step in range(40, -1, -1)]),
    size=st.integers(1, 2000),
    marker_lost=st.booleans(),
)
def test_only_a_whole_run_of_passes_reads_as_a_pass(
    tmp_path_factory, kinds, event, when, how, at, size, marker_lost
):
    folder, options, when = tmp_path_factory.mktemp("run"), CaseOptions(), when % len(kinds)
    cases, path = expand("batchnorm", {"seed": range(len(kinds))}), folder / "live" / "run"

    def before(case):
        if case["seed"] == when and event:
            if event == "kill":  # all that a killed lab leaves is what is on the disk
                shutil.copytree(folder / "live", folder / "killed", ignore=shutil.ignore_patterns("*.lock"))
                return
            if "cancel" in event:
                options.stop.request()
            if event != "cancel":
                raise {"interrupt": KeyboardInterrupt, "lose the node": RunnerLost}.get(event, Stopped)

    passes, ended = set(kinds) == {"pass"}, not event or (event == "cancel" and when == len(kinds) - 1)
    with suppress(LabError, KeyboardInterrupt):
        live = Run.of(sweep(cases, [runner(kinds, before)], options, Output(path)))
        said = opinions(live)
        assert said == dict.fromkeys(said, passes and (ended or event == "kill"))
    path = folder / "killed" / "run" if event == "kill" else path
    if marker_lost:
        path.with_name("run.inflight").unlink(missing_ok=True)
    green = not damage(path, how, at, size) and passes and ended
    status, printed = command("report", path, "--out", folder / "r.xml")
    assert (status == 0, bool(SAYS_PASS.search(printed))) == (green, green)
    try:
        run = rocmlab.load(path)
    except LabError:
        assert status == 2 and "is not a run file" in printed
        return
    run.save(folder / "again")
    for kept in (run, rocmlab.load(folder / "again")):
        said = opinions(kept)
        assert said == dict.fromkeys(said, green)
    assert status == gated(run) == (1 if run.findings else 0 if green else 2)


@pytest.mark.quick
def test_an_incomplete_run_says_how_far_it_got_in_every_output(tmp_path):
    run = replace(run_of(*["pass"] * 5), missing=55)
    run.save(tmp_path / "run")
    said = "Incomplete: 5 of 60 cases checked."
    assert run.state == "incomplete" and run.view().headline.startswith(said)
    assert "rl-banner rl-warn" in run.view().parts[0]
    issue = issue_markdown(run)
    assert issue.startswith("# Incomplete run") and said in issue
    status, printed = command("report", tmp_path / "run", "--out", tmp_path / "r.xml")
    assert status == 2 and printed.startswith(said)
    root = ElementTree.parse(tmp_path / "r.xml").getroot()
    assert (root.get("tests"), root.get("errors")) == ("6", "1")
    assert "55 of 60 planned cases have no result" in root.find(".//error").get("message")


@pytest.mark.parametrize(
    ("kind", "state", "statuses"), [("serious", "serious", (1, 1)), ("minor", "incomplete", (1, 2))]
)
def test_a_finding_in_an_incomplete_run_is_told_with_the_gap(kind, state, statuses):
    run = replace(run_of("pass", kind), missing=4)
    assert (run.state, run.overall_status.exit_status(), run.overall_status.exit_status("serious")) == (
        state,
        *statuses,
    )
    assert "2 of 6 cases checked" in run.view().headline
    assert "2 of 6 cases checked" in issue_markdown(run, rerun=False)


@pytest.mark.parametrize(
    ("kinds", "status"), [("", 2), ("method", 2), ("unsupported", 0), ("pass method", 0)]
)
@pytest.mark.quick
def test_what_has_no_verdict_is_no_pass(kinds, status):
    run = run_of(*kinds.split())
    assert (run.state, gated(run)) == ("incomplete", status)


def test_a_run_whose_cases_all_lacked_memory_checked_nothing():
    (refused,) = (run := run_of("unsupported")).results
    assert gated(replace(run, results=(replace(refused, details={NOT_RUN: True}),))) == 2


@pytest.mark.parametrize(
    ("name", "recorded"), [(name, name) for name in ("matrix", "conv", "stats")] + [("eig", "eig-study")]
)
def test_a_study_that_stopped_early_says_so_first(name, recorded):
    whole = rocmlab.load(f"recorded:h100-{recorded}")
    passed = tuple(result for result in whole.results if result.verdict == "pass")
    study = rocmlab.study(name, run=replace(whole, results=passed, missing=1))
    assert study.view().headline.startswith("Incomplete") and not SAYS_PASS.search(study.text)
    assert gated(study) == 2


def test_a_file_of_the_first_release_keeps_its_meaning_only_while_it_is_whole(tmp_path):
    header, passed, wrong, _ = FORMAT_1.read_text(encoding="utf-8").splitlines()
    path = tmp_path / "run"

    def status(*lines):
        path.write_text("\n".join((header, *lines, "")), encoding="utf-8")
        return command("report", path, "--out", tmp_path / "r.xml")[0]

    assert (status(passed), status(passed, wrong), status(passed, wrong[:200])) == (0, 1, 2)
    (tmp_path / "run.inflight").write_text(json.dumps([json.loads(wrong)["case"]]))
    assert status(passed) == 2


@pytest.mark.parametrize("short", ["a", "b"])
def test_a_comparison_with_an_incomplete_run_is_incomplete(short, tmp_path):
    for name in "ab":
        replace(run_of("pass"), missing=3 * (name == short)).save(tmp_path / name)
    status, printed = command("compare", tmp_path / "a", tmp_path / "b")
    assert status == 2 and f"Incomplete: {short} has 1 of its 4 cases." in printed


def test_the_panels_run_is_incomplete_until_its_last_case():
    cases, options, live = expand("batchnorm", {"seed": range(3)}), CaseOptions(), LiveSweep()
    runners = [runner(["pass"] * 3, lambda case: options.stop.request())]
    live.check(cases, runners, options.stop)
    assert Run.of(live.record(cases, runners)).view().headline.startswith("Incomplete: 1 of 3 cases checked")
