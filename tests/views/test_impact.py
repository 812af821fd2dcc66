import re
from dataclasses import replace
from xml.etree import ElementTree

import nbformat
import pytest

import rocmlab
from rocmlab.api.results import Ranking
from rocmlab.engine.search_runner import Rate
from rocmlab.investigation.repro.script import Script
from rocmlab.investigation.repro.shrink import Shrunk
from rocmlab.investigation.search.result import SearchResult
from rocmlab.lab.panel.selection import Selection
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.share.issue_of_run import issue_markdown
from rocmlab.share.junit import junit_xml
from rocmlab.share.notebook_page import notebook_page
from rocmlab.views.call_search import call_search_document
from rocmlab.views.grid import MOST_CELLS, run_grid
from rocmlab.views.headlines import headline
from rocmlab.views.plots.run import run_plots
from rocmlab.views.ranking import describe_case, shown_results, where_time_goes
from rocmlab.views.remarks import remarks_on
from rocmlab.views.result import result_html
from rocmlab.views.run import banner_html
from rocmlab.views.script import script_document
from rocmlab.views.shrink import shrink_document
from tests.impacts import KNOWN, THREAD, any_call, result, run_of


@pytest.mark.quick
def test_a_healthy_capture_says_first_that_nothing_is_serious():
    run = Ranking.of(run_of(*["pass"] * 23, *["known"] * 12, counted=True))
    assert run.view().headline == (
        "Nothing serious was found. 12 of 35 cases have minor errors: no more than the call's narrowest "
        "dtype rounds anyway. They are known upstream, on every GPU."
    )


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (
            "known minor serious pass",
            "1 of 4 cases is seriously wrong. One thing decides: it fails when seed is 2. "
            "2 more have minor errors. 1 of them is known upstream, on every GPU.",
        ),
        ("pass method method", "Nothing found in 3 cases: 1 pass, 2 not judged."),
        (
            "unsupported own",
            "Nothing found in 2 cases: 1 unsupported, 1 not judged. This build has no such kernel. "
            "rocmlab's own code failed on 1 case.",
        ),
        ("crash unsupported method", "1 of 3 cases crashed. Of the rest: 1 unsupported, 1 not judged."),
    ],
)
def test_headlines(kinds, expected):
    assert headline(run_of(*kinds.split()).results) == expected


def test_what_was_not_judged_says_why():
    assert headline(run_of("method").results).endswith("was not judged: its output is random.")
    assert remarks_on(run_of("method", "method", "own")) == [
        "1 case not judged, through an error in rocmlab: KeyError: 'weight'.",
        "2 cases not judged: its output is random.",
    ]


@pytest.mark.parametrize(
    ("other", "tone"),
    [
        *[("pass", "good"), ("serious", "bad"), ("minor", "minor")],
        *[("unsupported", "plain"), ("method", "plain"), ("own", "warn")],
    ],
)
def test_a_banner_is_green_only_if_every_case_passed(other, tone):
    assert f"rl-banner rl-{tone}" in banner_html(run_of("pass", other))


@pytest.mark.quick
def test_serious_findings_come_first():
    run = run_of("minor", "crash", "pass", "known", "serious", counted=True)
    assert [finding.case["seed"] for finding in run.findings] == [1, 4, 0, 3]
    assert [shown.case["seed"] for shown in shown_results(run.results)] == [1, 4, 0, 2, 3]
    assert where_time_goes(run.results).endswith(f"44% of it in {describe_case(run.results[0].case)}.")
    selection = Selection()
    selection.set_drawn_run(run)
    assert selection.result.verdict == "crash"


def test_the_grid_the_plot_and_the_frame_tell_the_impacts_apart():
    run = run_of("pass", "known", "serious", "method")
    assert re.findall(r"<b>(.*)</b>", run_grid(run)) == [*("✓ pass", "≈ minor", "✗ wrong", "? not judged")]
    assert [trace["name"] for trace in run_plots(run.results)[0]["data"]] == ["pass", "minor", "wrong"]
    assert run.frame[["verdict", "impact", "known", "unjudged"]].values.tolist() == [
        ["pass", "", "", ""],
        ["wrong", "minor", KNOWN.id, ""],
        ["wrong", "serious", "", ""],
        ["unsupported", "", "", "method"],
    ]


def test_an_axis_named_backend_is_kept_apart_from_the_backend_that_ran():
    results = tuple(
        result(kind, Case("new", {"backend": asked}), backend="math")
        for kind, asked in (("pass", "math"), ("serious", "flash"))
    )
    assert headline(results).endswith("it fails when backend is flash.")
    frame = rocmlab.Run((Machine(),), results).frame
    assert (list(frame.case_backend), list(frame.backend)) == (["math", "flash"], ["math", "math"])


def test_a_known_fault_links_only_to_web_pages():
    sources = ("javascript:alert(1)", "file:///etc/hosts", THREAD, 'https://a.example/"><b>')
    known = replace(KNOWN, title="<i>rounded</i>", sources=sources)
    card = result_html(replace(run_of("minor").results[0], known=known), Machine())
    assert re.findall(r'href="([^"]*)"', card) == [THREAD, "https://a.example/&#34;&gt;&lt;b&gt;"]
    assert "&lt;i&gt;rounded&lt;/i&gt;</b>: known upstream, on every GPU." in card


@pytest.mark.quick
def test_an_issue_says_minor_and_known():
    text = issue_markdown(run_of("known"), rerun=False)
    assert "has a minor rounding error" in text.splitlines()[0]
    assert all(part in text for part in ("**wrong, minor**", "known upstream, on every GPU", THREAD))


@pytest.mark.parametrize(
    ("fail_on", "minor", "failures"), [("any", "failure", "2"), ("serious", "system-out", "1")]
)
def test_junit(fail_on, minor, failures):
    root = ElementTree.fromstring(junit_xml(run_of("known", "serious", "method"), fail_on=fail_on).encode())
    first, second, third = (case[0] for case in root.iter("testcase"))
    assert (first.tag, second.tag, third.tag, root.get("failures")) == (minor, "failure", "skipped", failures)
    assert first.text.startswith("minor: ") and THREAD in first.text
    assert third.get("message") == "not judged: its output is random"


def test_an_export_leads_with_the_serious_findings():
    outputs = [next(run_of(kind).view().outputs()) for kind in ("pass", "minor", "own", "serious")]
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", **o) for o in outputs])
    page, _ = notebook_page(nbformat.v4.new_notebook(cells=[cell]), "n", redact=False)
    lead = page.partition('id="findings"')[2].partition("</section>")[0]
    assert re.findall(r"rl-badge[^>]*>([^<]*)", lead) == ["✗ finding", "? incomplete", "≈ minor", "note"]


def test_a_study_shows_minor_findings_as_minor():
    run = rocmlab.load("recorded:h100-stats")
    slight = result("known", run.results[0].case)
    study = rocmlab.study("stats", run=replace(run, results=(slight, *run.results[1:])))
    assert study.text.startswith("```text\nNothing serious was found.")
    assert "Minor: The statistics are rounded" in study.text
    assert "rl-banner rl-minor" in study.view().parts[0]


@pytest.mark.timeout(120)
def test_a_run_of_many_functions_stays_small_and_names_them():
    def kind(function, sample):
        return "serious" if function >= 496 and sample else "minor" if sample == 3 else "pass"

    results = tuple(
        result(kind(function, sample), any_call(f"f{function}", dtype, sample))
        for function in range(500)
        for dtype in ("float32", "bfloat16")
        for sample in range(20)
    )
    view = rocmlab.Run((Machine(),), results).view()
    assert view.headline == (
        "152 of 20,000 cases are seriously wrong. They are in aten.f496.default, aten.f497.default, "
        "aten.f498.default and 1 more. 992 more have minor errors."
    )
    grid, details = view.parts[0], view.parts[-1]
    assert re.findall(r"<b>(.*)</b>", grid) == ["✗ wrong"] * 8 + ["≈ minor"] * (MOST_CELLS - 8)
    assert "<span>1 pass, 19 wrong</span>" in grid
    assert "480 more likely causes" in details
    assert len(grid + details) < 1_000_000
    assert describe_case(results[0].case) == "aten.f0.default float32"


@pytest.mark.parametrize("kind", ["minor", "serious"])
@pytest.mark.quick
def test_the_steps_after_a_finding_keep_its_impact(kind):
    finding, machine = run_of(kind).results[0], Machine()
    views = (
        call_search_document(SearchResult(machine, finding.case, result=finding, baseline=finding)).view(),
        shrink_document(Shrunk(machine, finding, finding, Rate(1, 1))).view(),
        script_document(Script(machine, finding, "", 1, "WRONG: output")).view(),
    )
    assert {(view.finding, view.minor) for view in views} == {(True, kind == "minor")}
    assert all(f"rl-banner rl-{'minor' if kind == 'minor' else 'bad'}" in view.parts[0] for view in views)
