"""MIOpen's search in a first call: how long it may take, and who sees what it stores."""

import json
import sys
import textwrap
import time
from pathlib import Path

import pytest

from rocmlab.engine.databases import private_databases
from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import CaseOptions
from rocmlab.engine.search_runner import Experiment, Purpose
from rocmlab.investigation.program.run import Watch
from rocmlab.investigation.repro.reproduce import runner_for, time_limit
from rocmlab.investigation.search.call_candidates import candidates
from rocmlab.investigation.search.of_call import search_call
from rocmlab.model.result import Result
from rocmlab.share.issue_of_run import issue_markdown
from rocmlab.views.call_search import call_search_headline
from rocmlab.views.headlines import LONG_SEARCH
from tests.faults import before_batch_norm
from tests.investigation.planted import Planted, wrapped
from tests.ops.planting import around_kernel
from tests.programs import run_once
from tests.rocm.pretend import SHAPE, Clock, rocm_fixture  # noqa: F401

GEMM, FOREVER = "MIOPEN_DEBUG_CONV_GEMM", 10**6


def test_a_long_search_is_no_hang(rocm):
    rocm.behave(search_s=500)
    assert rocm.run("conv").results[0].verdict == "pass"


def test_an_endless_search_is_named_and_skipping_it_is_tried_first(rocm):
    rocm.behave(search_s=500)
    run = rocm.run("conv", timeout=60)
    (result,) = run.results
    assert (result.verdict, result.details) == ("timeout", {"in_search": True})
    assert result.limit_s == 60 and result.message.endswith("it passes")
    assert LONG_SEARCH in issue_markdown(run, rerun=False).partition("\n")[0]
    assert time_limit(result, 120) == 60
    first, *rest = candidates(result, run.machine)
    assert first.env == {"MIOPEN_FIND_MODE": "2"}
    assert not any("benchmark" in remedy.snippet or "FIND_MODE" in remedy.snippet for remedy in rest)


def test_a_call_that_hangs_without_the_search_too_is_a_hang(rocm):
    rocm.behave(call_s=FOREVER)
    (result,) = rocm.run("conv").results
    assert (result.verdict, result.details) == ("timeout", {})
    assert "also hangs with MIOPEN_FIND_MODE=2" in result.notes[0]


@pytest.mark.parametrize(("op", "env"), [("batchnorm", None), ("conv", "MIOPEN_FIND_MODE=2")])
def test_a_call_that_cannot_search_gets_no_more_time(rocm, op, env):
    rocm.behave(call_s=200)
    (result,) = rocm.run(op, env=env).results
    assert (result.verdict, result.limit_s, result.details, result.notes) == ("timeout", 120, {}, ())


def test_a_timeout_is_not_laid_on_earlier_cases(rocm):
    cache, wish = rocm.folder / "db" / "compiled", rocm.folder / "0-0-200.elapse"
    compiles = before_batch_norm(f"""
        if x.dtype == torch.float16 and not os.path.exists({str(cache)!r}):
            for name in {(str(cache), str(wish))!r}: open(name, 'w').close()
            time.sleep(600)
    """)
    (machine,) = rocm.pool.machines()
    cases = [make_case("batchnorm", {"shape": SHAPE, "dtype": dtype}) for dtype in ("float32", "float16")]
    _, late = (rocm.pool.run(case, machine, CaseOptions(False, prelude=compiles)) for case in cases)
    assert (late.verdict, late.depends_on) == ("timeout", ())
    assert "finished in time when it was run again" in late.notes[0]


def test_each_setting_of_a_sweep_searches_for_itself(rocm):
    rocm.behave(bad_solver=True)
    run = rocm.run("conv", env=f"{GEMM}=0,unset", seed=[0, 1])
    assert [result.verdict for result in run.results] == ["pass", "pass", "error", "error"]
    assert list(rocm.database.iterdir()) == []


def test_workers_start_from_the_users_records_and_the_profiler_from_the_cases(rocm):
    (rocm.database / f"{SHAPE}.ufdb.txt").touch()
    run = rocm.run("conv", shape=[SHAPE, "2x4x7x7"], timing=True)
    assert all(result.kernels for result in run.results)
    assert rocm.count("searched") == 1


def test_only_the_database_is_copied_from_its_folder(rocm, tmp_path):
    for name in ("gfx1100.ufdb.txt", "gfx1100.udb", "weights.bin"):
        (rocm.database / name).touch()
    (copy,) = private_databases({}, tmp_path, tmp_path).values()
    assert sorted(file.name for file in Path(copy).iterdir()) == ["gfx1100.udb", "gfx1100.ufdb.txt"]


@pytest.mark.parametrize("after", [0, 1], ids=["alone", "after another case"])
def test_each_trial_searches_for_itself(rocm, after):
    case, (machine,) = make_case("conv", {"shape": SHAPE}), rocm.pool.machines()
    experiment = Experiment(case, CaseOptions(False), (make_case("batchnorm", {"shape": SHAPE}),) * after)
    runner = runner_for(rocm.pool, machine, Result(case, "error"), Purpose.WORKAROUND)
    runner.conduct(lambda: [runner.run(experiment) for _ in range(2)])
    assert (rocm.count("searched"), list(rocm.database.iterdir())) == (2, [])


def test_one_workaround_does_not_prove_the_later_ones(rocm, monkeypatch, capsys):
    def few(result, machine):
        return [
            remedy
            for remedy in candidates(result, machine)
            if GEMM in remedy.env or "benchmark" in remedy.snippet
        ]

    monkeypatch.setattr("rocmlab.investigation.search.of_call.candidates", few)
    rocm.behave(bad_solver=True)
    run = rocm.run("conv")
    found = search_call(rocm.pool, run.machine, run.results[0])
    assert [remedy.change for remedy in found.workarounds] == [f"Set {GEMM}=0"]
    assert [remedy.verdict for remedy in found.failed] == ["error"]
    assert "cudnn.benchmark on" in capsys.readouterr().err


@pytest.mark.parametrize("first_only", [False, True])
def test_no_change_is_proven_once_the_failure_has_gone_by_itself(pool, tmp_path, first_only):
    heals = f"""
    if x.dtype == torch.float64: open({str(tmp_path / "warm")!r}, "w").close()
    if not os.path.exists({str(tmp_path / "warm")!r}): raise RuntimeError("cold")
    """
    lab = Planted(pool, wrapped("torch.linalg.eigh", heals))
    found = search_call(lab, lab.machine, lab.result("eigh", shape="2x2"), first_only=first_only)
    assert (found.workarounds, found.finding) == ((), True)
    assert found.stopped_failing and call_search_headline(found).startswith("No change is proven")


# CALLS has the size of each call, and the seconds that it takes.
SCRIPT = """
    import pathlib, time, torch

    def elapse():
        (wish := pathlib.Path(f"{time.time_ns()}-{seconds}.elapse")).touch()
        while wish.exists():
            time.sleep(0.01)

    torch.elapse = elapse
    for size, seconds in CALLS:
        torch.nn.functional.conv2d(torch.randn(2, 4, size, size), torch.randn(4, 4, 3, 3))
        print("done")
"""
AS_ON_ROCM = f"""
import json
torch.version.hip, dumps = "7.0.51831", json.dumps
json.dumps = lambda *args, **kwargs: dumps(*args, **kwargs).replace('"device": "cpu"', '"device": "cuda:0"')
{around_kernel("convolution.default", "torch.elapse()")}
"""


@pytest.mark.parametrize(
    ("watch", "last", "message"),
    [
        (Watch(capture="default"), (6, 200), "hung for 120 s"),
        (Watch(), (7, 700), "after 600 s in a first call, during MIOpen's"),
    ],
    ids=["capture", "investigate"],
)
def test_a_scripts_first_call_gets_the_longer_limit(plant, tmp_path, monkeypatch, watch, last, message):
    monkeypatch.chdir(tmp_path)
    clock = Clock(tmp_path, 5)
    for name, module in list(sys.modules.items()):
        times_calls = name.startswith("rocmlab.investigation.recording.") or name.endswith(
            ".program.supervision"
        )
        if times_calls and getattr(module, "time", None) is time:
            monkeypatch.setattr(module, "time", clock)
    plant(AS_ON_ROCM)
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT).replace("CALLS", json.dumps([(6, 500), last])))
    ending = run_once("train.py", watch).end
    assert (ending.stdout, ending.failure) == ("done\n", "timeout"), ending
    assert message in ending.message
    assert ending.in_search == (ending.limit_s is not None) == ("MIOpen" in message)
