import json
from dataclasses import replace

import pytest

import rocmlab
from rocmlab.api.results import Run
from rocmlab.engine.runners import local_runners
from rocmlab.engine.sweep import sweep
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.groups import by_cause
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Kernel, Latency, Result
from rocmlab.studies.catalog import hunt_recipe, study_recipe
from rocmlab.studies.hunt import plan as hunt_plan

CPU = Machine()
GPU = Machine("cuda:0", "cuda:0", "Stand-in GPU", "rocm", torch="2.9.1", vendor_library="MIOpen 3.5.0")


@pytest.fixture
def run_on_cpu(pool):
    """A function that runs cases on the CPU, after the code `fault`."""

    def run(cases, fault="", timing=False):
        return sweep(cases, local_runners(pool, cases, "cpu"), CaseOptions(timing, prelude=fault))

    return run


def stand_in(name, **fields):
    """A study's GPU plan with made-up results, to reach the parts of its view that a CPU cannot."""
    results = [
        Result(case, **{"verdict": "pass", **{field: value_of(case) for field, value_of in fields.items()}})
        for case in study_recipe(name).cases(GPU, False)
    ]
    return rocmlab.study(name, run=RunRecord((GPU,), tuple(results)))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("stats", "The reported shape, 20x896x59x91, is not in this run."),
        ("eig", "round trip through the CPU would show nothing"),
        ("conv", "Speed-up of channels_last"),
    ],
)
def test_a_study_shows_the_same_after_it_is_saved(run_on_cpu, tmp_path, name, words):
    cases = study_recipe(name).cases(CPU, True)
    study = rocmlab.study(name, run=run_on_cpu(cases, timing=True))
    assert not study.findings and words in study.text
    study.save(tmp_path / "a run.jsonl")
    again = rocmlab.study(name, run=tmp_path / "a run.jsonl")
    assert again.text == study.text
    assert json.loads(json.dumps([part for part in again.view().parts if isinstance(part, dict)]))


def test_the_reports_that_fit_run_and_the_rest_are_listed(run_on_cpu):
    fault = "torch.linalg.eigvals = lambda a: 1 / 0"
    # The hunt notebook's test runs the whole plan.
    cases = [case for case in study_recipe("reported").cases(CPU, True) if case.op in ("eigvals", "conv")]
    study = rocmlab.study("reported", run=run_on_cpu(cases, fault))
    rows = {line.split()[0]: line for line in study.text.splitlines() if line}
    assert " error " in rows["cpu-eigvals-nonfinite-segv"]
    assert " pass " in rows["cpu-conv-c1-weight-channels-last"]
    assert " not run " in rows["cuda-conv3d-bf16-large"]
    assert " not covered " in rows["cuda-syncbn-half-counts"]


def test_a_hunt_finds_a_planted_fault_as_one_cause_on_each_backend(run_on_cpu):
    fault = """
def broken(real):
    return lambda x, *rest, **options: real(x, *rest, **options) + (x.stride(1) == 1 and x.stride(-1) > 1)
for name in [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]:
    setattr(torch.nn.functional, name, broken(getattr(torch.nn.functional, name)))
"""
    hunt = rocmlab.hunt("conv", run=run_on_cpu(hunt_plan("conv", CPU, True, sampled=3), fault))
    groups = by_cause(hunt)
    assert all("wrong output with channels innermost" in group.title for group in groups)
    assert len(groups) == len({result.backend for result in hunt.findings}) < len(hunt.findings) / 4
    assert "likely cause" in hunt.text and "--layout channels_last" in hunt.text


@pytest.mark.quick
def test_the_stats_study_sets_the_reported_figures_beside_the_measured():
    text = stand_in("stats", latency=lambda case: Latency(200, bandwidth_gbps=500, copy_gbps=2000)).text
    assert "25% and 25% of a copy's 2,000 GB/s" in text
    reported = [line for line in text.splitlines() if "MI300" in line]
    assert len(reported) == 2 and all(line.startswith("reported") for line in reported)


@pytest.mark.quick
def test_the_eig_study_names_the_library_the_cliff_and_the_faster_way():
    def latency(case):
        return Latency(5000 if case.get("via") == "device" and case["shape"][-1] > 32 else 100)

    text = stand_in("eig", latency=latency, backend=lambda case: "magma").text
    assert "eig is served by magma" in text and "by up to 50x" in text
    assert "Cliff, on the device: 1x32x32 takes 100 us, and 1x33x33 takes 5 ms." in text
    assert "cannot run eig" in stand_in("eig", verdict=lambda case: "unsupported").text


@pytest.mark.quick
def test_the_conv_study_shows_what_the_variable_changed():
    def kernels(case):
        converts = case["layout"] == "channels_last" and case.env["PYTORCH_MIOPEN_SUGGEST_NHWC"] == "0"
        return (Kernel("batched_transpose" if converts else "igemm", 1, 7.0, converts),)

    lines = stand_in("conv", kernels=kernels, latency=lambda case: Latency(20)).text.splitlines()
    converting = [line for line in lines if "channels_last spends 7 us converting" in line]
    assert any("batched_transpose" in line and "layout conversion" in line for line in lines)
    assert len(converting) == 27 * 3 and all("NHWC=0" in line for line in converting)


@pytest.mark.quick
def test_the_matrix_flags_a_silent_fall_back():
    study = stand_in("matrix", backend=lambda case: "native" if "bfloat16" in case["test"] else "miopen")
    assert "In 80 (all bfloat16) the tested side silently ran as native." in study.text
    assert study.text.count("test_batchnorm_2D_train_NCHW_vs_cpu_float32") == 1
    assert study.text.count("skipped upstream") == 3


def test_a_strangers_words_stay_text():
    study = stand_in("matrix", verdict=lambda case: "error", message=lambda case: "<script>\n```")
    assert study.text.startswith("````text") and study.text.count("````") == 2
    assert not any("<script>" in part for part in study.view().parts)


@pytest.mark.quick
def test_bad_requests_are_refused_before_anything_runs(tmp_path):
    saved, empty = stand_in("stats"), Run((GPU,), ())
    (tmp_path / "taken").touch()
    for call, words in [
        (lambda: rocmlab.study("matrx"), "did you mean matrix"),
        (lambda: rocmlab.hunt("batchnorm_matrix"), "unknown operator"),
        (lambda: rocmlab.study("matrix", run=saved), "holds cases of batchnorm_stats"),
        (lambda: rocmlab.study("matrix", run=empty), "no results"),
        (lambda: rocmlab.study("stats", run=saved, quick=True), "do not apply"),
        (lambda: rocmlab.study("stats", out=tmp_path / "taken"), "exists"),
        (lambda: rocmlab.study("stats", timeout=0), "timeout"),
        (lambda: rocmlab.study("matrix", env="PYTORCH_MIOPEN_SUGGEST_NHWC=true"), "legal values"),
    ]:
        with pytest.raises(rocmlab.LabError, match=words):
            call()


def test_the_commands(cli, tmp_path):
    ran = cli(
        "study",
        "matrix",
        "--quick",
        "--device",
        "cpu",
        "--env",
        "PYTORCH_MIOPEN_SUGGEST_NHWC=0,1",
        "--out",
        "m",
    )
    assert ran.returncode == 0, ran.stderr
    assert "All 60 tests (2 settings of the variables) pass" in ran.stdout
    assert "PYTORCH_MIOPEN_SUGGEST_NHWC is ignored by this build" in ran.stdout
    assert rocmlab.study("matrix", run=tmp_path / "m").text == ran.stdout.strip()

    crashed = Result(hunt_recipe("eig").cases(GPU, True)[0], "crash", message="died")
    replace(Run((GPU,), ()), results=(crashed,)).save(tmp_path / "h")
    shown = cli("hunt", "eig", "--run", "h")
    assert shown.returncode == 1 and "rocmlab run eig --shape" in shown.stdout
