import gzip
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from rocmlab import LabError
from rocmlab.engine import runfile
from rocmlab.engine.saving import Output
from rocmlab.model.case import Case
from rocmlab.model.details import ResultDetails
from rocmlab.model.ending import Ending
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.resources import DATA
from rocmlab.model.result import VERDICTS, Check, Kernel, Latency, Result

pytestmark = pytest.mark.quick

FORMAT_1 = Path(__file__).with_name("format1.jsonl")  # never regenerate it: users have files like it

numbers = st.floats(1e-9, 1e9)
cases = st.builds(
    Case,
    st.text(),
    st.fixed_dictionaries({"shape": st.lists(st.integers(1, 999)).map(tuple), "eps": numbers}),
    st.dictionaries(st.text(), st.none() | st.text(), max_size=2),
)
results = st.builds(
    Result,
    cases,
    st.sampled_from(VERDICTS),
    impact=st.sampled_from(["serious", "minor"]),
    limit_s=st.none() | numbers,
    checks=st.tuples(st.builds(Check, st.text(), st.booleans(), st.none() | numbers, st.none() | numbers)),
    latency=st.none() | st.builds(Latency, numbers, numbers, st.tuples(numbers)),
    kernels=st.tuples(st.builds(Kernel, st.text(), st.integers(1, 9), numbers)),
    log=st.text(),
    depends_on=st.lists(cases, max_size=2).map(tuple),
)


@seed(1)
@settings(max_examples=25, deadline=None, database=None)
@given(st.lists(results, max_size=3), st.data())
def test_a_run_reads_back_whole_and_a_cut_costs_one_line(tmp_path_factory, saved, data):
    path = tmp_path_factory.mktemp("runs") / "run.jsonl"
    run = RunRecord((Machine(torch="2.13.0"), Machine(name="node2/cpu")), tuple(saved), "2026-01-01")
    Output(path).save(run)
    assert runfile.read(path) == run
    whole = path.read_bytes()
    cut = whole[: data.draw(st.integers(whole.index(b"\n") + 1, len(whole)))]
    path.write_bytes(cut)
    kept = runfile.read(path)
    assert len(kept.results) >= cut.count(b"\n") - 1
    assert kept.results == run.results[: len(kept.results)]
    assert bool(kept.notes) == (len(cut.splitlines()) - 1 > len(kept.results))


def test_format_1_opens_whole():
    run = runfile.read(FORMAT_1)
    assert (run.machine.torch, run.notes) == ("2.13.0+cpu", ())
    assert [result.verdict for result in run.results] == ["pass", "wrong", "crash"]
    assert run.results[1].case["shape"] == (16, 3, 224, 224)
    assert run.results[1].case.env == {"OMP_NUM_THREADS": "2", "MIOPEN_FIND_MODE": None}
    assert "output" in run.results[1].failed_checks
    assert run.results[0].latency.samples_us
    assert "SGEBAL" in run.results[2].log


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: gzip.compress(text.encode("utf-32")),
        lambda text: gzip.compress(text.encode()),
        lambda text: ("\n" + text.replace("\n", "\n\n")).encode() + b"\0" * 99,
    ],
)
def test_a_file_as_people_save_it_is_the_same_run(tmp_path, save):
    (tmp_path / "run").write_bytes(save(FORMAT_1.read_text(encoding="utf-8")))
    assert runfile.read(tmp_path / "run") == runfile.read(FORMAT_1)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b'{"format": 2}\n', "format 2.*upgrade"),
        (b"", "not a run file"),
        (b"[1]", "not a run file"),
        (b"\x89PNG\0\xff", "not a run file"),
        (gzip.compress(b"x" * (17 << 20)), "over the limit"),
    ],
    ids=range(5),
)
def test_other_files_are_refused_by_name(tmp_path, content, says):
    (tmp_path / "run").write_bytes(content)
    with pytest.raises(LabError, match=says):
        runfile.read(tmp_path / "run")


def test_a_line_of_the_wrong_types_is_skipped_and_named(tmp_path):
    header, good, *_ = FORMAT_1.read_text(encoding="utf-8").splitlines()
    bad = json.dumps({**json.loads(good), "log": 5})
    (tmp_path / "run").write_text("\n".join((header, bad, good)), encoding="utf-8")
    run = runfile.read(tmp_path / "run")
    assert len(run.results) == 1
    assert "Line 2" in run.notes[0]


def test_an_existing_file_is_not_overwritten_unasked(tmp_path):
    (tmp_path / "run").write_text("precious")
    with pytest.raises(LabError, match="--overwrite"):
        Output(tmp_path / "run").save(runfile.read(FORMAT_1))
    assert (tmp_path / "run").read_text() == "precious"


@pytest.mark.parametrize(
    ("field", "value", "says"),
    [
        ("format", "1", 'cannot be "1"'),
        ("planned", -1, "cannot be -1"),
        ("planned", True, "cannot be true"),
        ("created", 5, "cannot be 5"),
        ("machine", [], r"cannot be \[\]"),
        ("machine", {"torch": 2.6}, "torch cannot be 2.6"),
        ("other_machines", ["cpu"], 'cannot be "cpu"'),
        ("notes", "one", 'cannot be "one"'),
        ("ending", {"verdict": "pass"}, "lacks 'case'"),
        ("left_out", None, "cannot be null"),
        ("plan", [{}], "lacks 'op'"),
    ],
)
def test_a_mistyped_field_of_the_header_is_named(tmp_path, field, value, says):
    (tmp_path / "run").write_text(json.dumps({"format": 1, field: value}), encoding="utf-8")
    with pytest.raises(LabError, match=f'bad "{field}" in its first line: .*{says}'):
        runfile.read(tmp_path / "run")


def test_a_plan_that_an_earlier_release_outgrew_is_not_believed(tmp_path):
    header = {"format": 1, "planned": 3, "plan": [{"op": "eig"}]}
    (tmp_path / "run").write_text(json.dumps(header), encoding="utf-8")
    run = runfile.read(tmp_path / "run")
    assert (run.missing, run.pending) == (3, ())


def reread(folder, result):
    """The result as the reader gives it, both from a line of its own and as a run's ending."""
    Output(folder / "run", overwrite=True).save(RunRecord((Machine(),), (result,), ending=result))
    run = runfile.read(folder / "run")
    assert run.results == (run.ending,)
    return run.ending


EIG = Case("eig", {})


def test_a_failed_check_of_the_first_release_gets_a_ceiling():
    passed, wrong, _ = runfile.read(FORMAT_1).results
    assert not any(check.ceiling for check in (*passed.checks, *wrong.checks) if check.passed)
    output = wrong.checks[0]
    assert output.ceiling == math.sqrt(output.budget * output.error)
    assert wrong.impact == "" and wrong.is_serious


@pytest.mark.parametrize(("error", "impact"), [(4.0, "serious"), (-4.0, ""), (10**400, "")], ids=range(3))
def test_a_check_of_today_or_a_damaged_one_gets_no_ceiling(tmp_path, error, impact):
    result = Result(EIG, "wrong", checks=(Check("output", False, error, 1),), impact=impact)
    assert reread(tmp_path, result) == result


@pytest.mark.parametrize(
    ("message", "stored", "limit_s"),
    [
        ("no answer after 0.5 s", None, 0.5),
        ("no answer after 60 s, nor in 240 s more for MIOpen's kernel search", None, 60),
        ("no answer after 60 s", 7, 7),
        ("it did no work for 30 s", None, None),
    ],
)
def test_a_stored_timeout_has_the_limit_that_it_missed(tmp_path, message, stored, limit_s):
    assert reread(tmp_path, Result(EIG, "timeout", message=message, limit_s=stored)).limit_s == limit_s


def test_a_file_that_planned_nothing_lacks_the_case_that_was_running(tmp_path):
    (tmp_path / "run").write_bytes(FORMAT_1.read_bytes())
    assert runfile.read(tmp_path / "run").missing == 0
    (tmp_path / "run.inflight").write_bytes(runfile.json_line([EIG]))
    assert runfile.read(tmp_path / "run").missing == 1


@pytest.mark.parametrize("junk", ["text", [1], 1e300, 10**400, True, {}, -(2**70)], ids=range(7))
def test_details_of_the_wrong_type_are_dropped(tmp_path, junk):
    details = dict.fromkeys(("status", "seconds", "peak_bytes", "runs", "failures", "count", "first_s"), junk)
    result = reread(tmp_path, Result(EIG, "crash", details=details))
    assert result.details == {} and Ending.of(result) == Ending(failures=1)


def test_details_are_checked_to_their_items_and_unknown_keys_stay(tmp_path):
    bad = {"idle": {"tf32": 3}, "cpu_pace_us": [1.5, 0], "dtypes": [None], "held": 1, "runs": 0}
    good = {"status": None, "seconds": 2, "explained": {"output": "x"}, "input": {"mean": None}, "mine": [{}]}
    result = Result(EIG, "pass", details={**bad, **good})
    assert reread(tmp_path, result) == replace(result, details=good)


@pytest.mark.parametrize("name", ["llama", "matrix", "eig"])
def test_a_recording_keeps_all_its_details_and_each_is_declared(name):
    path = DATA / "runs" / f"h100-{name}.jsonl.gz"
    stored = [json.loads(line)["details"] for line in gzip.decompress(path.read_bytes()).splitlines()[1:]]
    assert [result.details for result in runfile.read(path).results] == stored
    assert {key for details in stored for key in details} <= ResultDetails.__annotations__.keys()
