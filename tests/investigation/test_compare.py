import json
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest

import rocmlab
from rocmlab.engine.plan import make_case
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.compare import difference, retimed
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Kernel, Latency, Result
from rocmlab.worker.timing import median_and_spread

CPU = Machine(device_name="A CPU", torch="2.9.1")
GPU = Machine("cuda:0", "cuda:0", "A GPU", "rocm", torch="2.9.1")
CASE = make_case("batchnorm", {})


def timed(samples, *, waited=None, pace=100, kernels=None, case=CASE):
    if not isinstance(samples, list):
        samples = [samples * factor for factor in (0.97, 0.99, 1, 1.02, 1.1)]
    return Result(
        case,
        "pass",
        latency=Latency(*median_and_spread(samples), tuple(samples)),
        kernels=(Kernel("k", 4, kernels),) if kernels else (),
        details={} if waited is None else {"cpu_wait_us": waited, "cpu_pace_us": [pace, pace]},
    )


def run(*results, on=CPU):
    return rocmlab.Run((on,), results)


def changes(*runs):
    return [row["change"] for row in rocmlab.compare(*runs).to_dict()["cases"]]


def seeded(seed, verdict="pass", **fields):
    return Result(Case(CASE.op, {**CASE.axes, "seed": seed}), verdict, **fields)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("wrong", "pass", "fixed"),
        ("unsupported", "pass", "fixed"),
        ("pass", "crash", "broken"),
        ("pass", "unsupported", "broken"),
        ("unsupported", "wrong", "broken"),
        ("wrong", "error", "changed"),
        ("error", "unsupported", "changed"),
        ("wrong", "wrong", "failing"),
        ("unsupported", "unsupported", "same"),
        ("pass", "pass", "same"),
    ],
)
def test_verdicts(before, after, change):
    runs = run(Result(CASE, before)), run(Result(CASE, after))
    assert changes(*runs) == [change]
    assert rocmlab.compare(*runs).view().finding == (change == "broken")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("on", "fast", "slow"),
    [
        (CPU, timed(100), timed(200)),
        (CPU, timed(50_000, waited=900), timed(100_000, waited=2000)),
        (CPU, timed([100] * 90 + [9000] * 9, waited=9e4), timed([200] * 90 + [9000] * 9, waited=9e4)),
        (CPU, timed(20_000, waited=30_000), timed(200_000, waited=30_000)),
        (GPU, timed(1000, kernels=980), timed(1300, kernels=1280)),
        (GPU, timed(200, kernels=30), timed(190, kernels=60)),
        (GPU, timed(20_000, kernels=30), timed(40_000, kernels=30)),  # the work is on the host
        (GPU, timed(100), timed(200)),
    ],
)
def test_a_real_slowdown_is_flagged(on, fast, slow):
    assert changes(run(fast, on=on), run(slow, on=on)) == ["slower"]
    assert changes(run(slow, on=on), run(fast, on=on)) == ["faster"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("on", "fast", "slow"),
    [
        (CPU, timed(100), timed(135)),
        (CPU, timed(202, waited=0, pace=90), timed(366, waited=0, pace=165)),  # the whole CPU was slower
        (CPU, timed(100), timed([90, 110, 400, 900, 2000])),
        (CPU, timed(112, waited=0), timed(17_072, waited=170_000)),  # steady, and all of it load
        (CPU, timed(112, waited=0), timed([603, 30_000, 38_000, 40_000, 54_000], waited=900_000)),
        (GPU, timed(150, kernels=60), timed(255, kernels=61)),
        (GPU, timed(150, kernels=60), timed(400, kernels=60)),
        (GPU, timed(70, kernels=60), timed(200, kernels=60)),
        (GPU, timed(40, kernels=2), timed(40, kernels=4)),
        (GPU, timed(150), timed(255)),
    ],
)
def test_noise_is_not(on, fast, slow):
    assert changes(run(fast, on=on), run(slow, on=on), run(fast, on=on)) == ["same", "same"]
    assert changes(run(slow, on=on), run(fast, on=on)) == ["same"]


def test_load_that_could_hide_a_change_is_named():
    assert "Too noisy" in rocmlab.compare(run(timed(100)), run(timed(9000, waited=1e5))).remarks[0]
    assert not rocmlab.compare(run(timed(100)), run(timed(110))).remarks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the wait")
def test_the_wait_for_the_cpu_is_recorded(check):
    assert check("eig", timing=True).results[0].details["cpu_wait_us"] >= 0


def test_another_devices_timing_is_shown_and_is_no_regression():
    comparison = rocmlab.compare(run(timed(100), on=GPU), run(timed(900)))
    assert not comparison.regressions
    assert comparison.frame.time_ratio[0] == 9
    assert "9x, on another device" in comparison.view().parts[1]
    assert comparison.machine_differences["device_name"] == ["A GPU", "A CPU"]


def test_cases_on_one_side_are_listed():
    comparison = rocmlab.compare(run(seeded(0), seeded(1)), run(seeded(0), seeded(2, "wrong")))
    alone = [(row["only_in"], row["case"]["seed"]) for row in comparison.to_dict()["unmatched"]]
    assert alone == [("run 1", 1), ("run 2", 2)]
    assert "only in run 2, with 1 finding" in comparison.remarks[1]


def test_a_default_that_a_file_leaves_out_and_a_run_wide_variable_do_not_part_cases():
    terse = Result(Case("batchnorm", {"shape": CASE["shape"]}, {"OMP_NUM_THREADS": "1"}), "wrong")
    comparison = rocmlab.compare(run(terse), run(Result(CASE, "pass")))
    assert list(comparison.frame.change) == ["fixed"]
    assert comparison.machine_differences == {"OMP_NUM_THREADS": ["1", "unset"]}


def test_a_toggled_variable_does():
    off, on = (Case(CASE.op, CASE.axes, {"OMP_NUM_THREADS": value}) for value in "12")
    assert changes(run(Result(off, "wrong"), Result(on, "pass")), run(Result(on, "pass"))) == ["same"]


def test_ten_thousand_results_on_two_kinds_of_gpu():
    other = replace(GPU, name="cuda:1", device_name="Another GPU")
    cases = [seeded(seed).case for seed in range(5000)]
    quick, slow = timed(1000), timed(5000)
    results = [replace(r, case=c, machine=m.name) for m, r in ((GPU, quick), (other, slow)) for c in cases]
    later = [*results[:0:-1], replace(results[0], latency=slow.latency)]
    comparison = rocmlab.compare(
        rocmlab.Run((GPU, other), tuple(results)), rocmlab.Run((other, GPU), tuple(later))
    )
    view = comparison.view()
    assert "1 slower, 9,999 unchanged" in view.headline
    assert len(json.dumps(view.parts)) < 1e6


def test_a_passing_load_is_timed_away():
    class Calm:
        def run(self, case, machine, options):
            return timed(100)

    runs = retimed([run(timed(100)), run(timed(900))], [Calm().run, Calm().run], CaseOptions())
    assert difference(*runs).pairs[0].change == "same"


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([run(seeded(0))], {}, "needs two runs"),
        (["batchnorm"], {"python": sys.executable}, "--python twice"),
        ([run(seeded(0)), run()], {}, "run 2 has no results"),
        ([run(seeded(0)), run(seeded(1))], {}, "no case in common.*seed"),
        ([run(seeded(0))] * 2, {"dtype": "float16"}, "only to a sweep"),
        ([run(Result(Case(CASE.op, CASE.axes, {"MINE": "1"}), "pass"))], {"python": "x"}, "--allow-env"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(LabError, match=message):
        rocmlab.compare(*arguments, **options)


def test_a_run_against_a_python(pool, monkeypatch):
    monkeypatch.setattr("rocmlab.investigation.comparing.Pool", lambda python: nullcontext(pool))
    old = run(Result(make_case("eig", {}), "error"))
    assert list(rocmlab.compare(old, python=sys.executable, timing=False).frame.change) == ["fixed"]


def test_command(cli, tmp_path):
    hostile = seeded(0, "wrong", message="<img src=x> /home/zelda/x", checks=(Check("output", False, 9, 1),))
    run(seeded(0)).save(tmp_path / "old.jsonl")
    run(hostile).save(tmp_path / "new.jsonl")
    done = cli("compare", "old.jsonl", "new.jsonl", "--out", "page.html")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "old.jsonl -> new.jsonl: 1 broken.")
    assert "&lt;img src=x&gt; ~/x" in (tmp_path / "page.html").read_text(encoding="utf-8")
    done = cli("compare", "batchnorm", "--dtyp", "float16")
    assert done.returncode == 2 and "did you mean dtype" in done.stderr


def test_the_nan_gradient_of_torch_26_is_fixed(cli, torch26):
    axes = "--shape 16x3x224x224 --dtype float16 --values uniform"
    axes += " --layout channels_last --grad-layout=contiguous"
    pythons = ("--python", torch26, "--python", sys.executable)
    done = cli("compare", "batchnorm", *pythons, *axes.split(), "--device", "cpu", "--no-timing", "--json")
    answer = json.loads(done.stdout)
    (case,) = answer["cases"]
    assert (done.returncode, case["change"]) == (0, "fixed")
    assert case["before"]["message"].startswith("grad_input: nan")
    assert answer["machines"]["torch"][0].startswith("2.6")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no /dev/stdin")
def test_a_run_file_may_come_through_a_pipe(cli, tmp_path):
    rocmlab.load("recorded:h100-eig").save(tmp_path / "run.jsonl")
    ran = cli(
        "compare", "/dev/stdin", "run.jsonl", input=(tmp_path / "run.jsonl").read_text(encoding="utf-8")
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    assert "no change" in ran.stdout
