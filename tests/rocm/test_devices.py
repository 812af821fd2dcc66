"""Which GPU is tested, and what is said of it. No AMD GPU takes part: see pretend_torch.py."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rocmlab.diagnosis.prediction import difference_from_prediction
from rocmlab.engine import cluster, plan
from rocmlab.engine.child import Child
from rocmlab.engine.plan import make_case, why_too_big
from rocmlab.engine.pool import CaseOptions
from rocmlab.engine.runners import why_no_gpu
from rocmlab.investigation.analysis.workload import WorkloadItem, run_workload
from rocmlab.model.codec import decode_machine
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from tests.rocm.pretend import CARD, IGPU, OTHER_CARD, SHAPE, rocm_fixture  # noqa: F401

RADEON = Machine("cuda:0", "cuda:0", "Radeon RX 7900 XTX", "rocm", "gfx1100", 96 * 10**9, torch="2.9.0")


@pytest.mark.parametrize("flag", [1, 0], ids=["by torch", "by its target"])
def test_a_sweep_takes_the_card_and_names_the_integrated_gpu(rocm, flag):
    rocm.behave([{**IGPU, "is_integrated": flag}, CARD])
    run = rocm.run("batchnorm", layout="contiguous,channels_last", seed=[0, 1])
    assert {(result.verdict, result.machine) for result in run.results} == {("pass", "cuda:1")}
    assert run.machine.gpus == 2  # none is hidden, which would change the card's BLAS library
    assert run.notes == (
        "Not tested: cuda:0 (Radeon Graphics, gfx1036, integrated). To test it, pass --device cuda:0.",
    )


def test_a_sweep_on_the_cpu_names_the_variable_that_hides_the_gpu(rocm):
    rocm.behave([])
    hidden = {"HIP_VISIBLE_DEVICES": ""}
    assert rocm.run("batchnorm", env=hidden).notes == (
        "No GPU was tested: torch sees none, and HIP_VISIBLE_DEVICES is set and empty. "
        "Unset HIP_VISIBLE_DEVICES to let it see every GPU.",
    )
    assert rocm.run("batchnorm", env=hidden, device="cpu").notes == ()


@pytest.mark.quick
def test_a_variable_that_the_build_does_not_read_is_not_blamed():
    assert why_no_gpu(Machine(torch="2.9.0", cuda="12.8", env={"HIP_VISIBLE_DEVICES": ""})) == ()
    (note,) = why_no_gpu(Machine(torch="2.9.0+cpu", env={"CUDA_VISIBLE_DEVICES": ""}))
    assert "CUDA_VISIBLE_DEVICES is set and empty" in note and "built for the CPU" in note


def test_a_sweep_is_split_among_cards_of_one_model_only(rocm):
    rocm.behave([CARD, OTHER_CARD, CARD])
    run = rocm.run("batchnorm", device="cuda")
    assert [machine.name for machine in run.machines] == ["cuda:0", "cuda:2"]
    assert "cuda:1 (Radeon RX 9070, gfx1201)" in run.notes[0]


@pytest.mark.parametrize(("gpus", "device"), [([IGPU], None), ([IGPU, CARD], "cuda:0")])
def test_an_integrated_gpu_is_tested_when_it_is_alone_or_asked_for(rocm, gpus, device):
    rocm.behave(gpus)
    run = rocm.run("batchnorm", device=device)
    assert (run.machine.arch, run.results[0].verdict, run.notes) == ("gfx1036", "error", ())


@pytest.mark.parametrize(("called_on", "ran_on", "notes"), [(None, "cuda:1", 1), ("cuda:0", "cuda:0", 0)])
def test_a_workload_takes_the_card_unless_its_script_chose(rocm, called_on, ran_on, notes):
    rocm.behave([IGPU, CARD])
    item = WorkloadItem(make_case("batchnorm", {"shape": SHAPE}), 1, device=called_on)
    run = run_workload(rocm.pool, [item], CaseOptions(False))
    assert (run.results[0].machine, len(run.notes)) == (ran_on, notes)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("each_kind", "used"), [(True, ["node1/gpu1", "node2/gpu0", "node3/gpu0"]), (False, ["node1/gpu1"])]
)
def test_a_cluster_chooses_likewise(each_kind, used):
    igpu = replace(RADEON, arch="gfx1036", integrated=True)
    every = {"node1/gpu0": igpu, "node1/gpu1": RADEON, "node2/gpu0": replace(RADEON, arch="gfx1201")}
    machines = [replace(machine, name=name) for name, machine in {**every, "node3/gpu0": igpu}.items()]
    kept, (note,) = cluster.choose_machines(machines, each_kind)
    assert [machine.name for machine in kept] == used
    assert [machine.name for machine in machines if machine.name not in note] == used


@pytest.mark.parametrize("amdsmi", [0, 3])
def test_the_runtime_counts_the_gpus_whatever_amdsmi_says(rocm, amdsmi):
    rocm.behave(amdsmi=amdsmi)
    run = rocm.run("batchnorm")
    assert [(machine.kind, machine.gpus) for machine in run.machines] == [("rocm", 1)]
    assert run.results[0].verdict == "pass"


def test_rocms_version_is_not_hips(rocm):
    (machine,) = rocm.pool.machines()
    assert (machine.hip, machine.rocm) == ("6.5.50421", "7.0.0")
    assert "ROCm 7.0.0" in str(machine)


@pytest.mark.parametrize(
    "build", [{"rocm": "7.0.0", "torch": "2.9.0"}, {"torch": "2.9.0+rocm7.0.0rc20250908"}]
)
def test_a_prediction_is_for_rocms_version(build):
    machine = decode_machine({"kind": "rocm", "hip": "6.5.50421", **build})
    result = Result(make_case("batchnorm", {}), "pass", backend="native")
    assert "with ROCm 7.0." in difference_from_prediction(result, machine)


def test_another_miopen_is_named_in_torchs_words(rocm):
    rocm.behave([CARD, CARD], other_miopen=True)
    (said,) = {machine.vendor_library for machine in rocm.pool.machines()}
    assert said.startswith("MIOpen ")
    assert said.endswith("compiled against (3, 4, 0) but found runtime version (3, 5, 1))")


def test_an_apus_memory_is_the_hosts(monkeypatch):
    def fits(machine, free_gb):
        monkeypatch.setattr(plan.psutil, "virtual_memory", lambda: SimpleNamespace(available=free_gb * 1e9))
        return not why_too_big(make_case("conv", {"shape": "4000x64x128x128", "mode": "eval"}), machine)

    apu = replace(RADEON, arch="gfx1151", integrated=True)  # input and output have 17 GB each
    assert (fits(RADEON, 21), fits(apu, 21), fits(apu, 60)) == (True, False, True)
    assert not fits(RADEON, 10)  # the input is drawn on the CPU


def test_a_verdict_outlasts_a_timer_without_memory(rocm):
    rocm.behave(factor=2, free=1 << 20, says_free=8 << 30)  # another program has just taken it
    (result,) = rocm.run("batchnorm", timing=True).results
    assert (result.verdict, result.latency) == ("wrong", None)
    assert "not enough free memory to time it" in result.notes[-1]


def test_the_timer_makes_do_with_the_memory_that_is_free(rocm):
    rocm.behave(free=100 << 20, cached=50 << 20)
    (result,) = rocm.run("batchnorm", timing=True).results
    assert (result.verdict, result.latency.copy_gbps) == ("pass", None)
    assert "too little free memory" in result.latency.clock
    assert rocm.count("emptied") == 1


def test_the_profiler_works_though_a_parent_has_started_the_gpu(rocm):
    run = rocm.run("batchnorm", timing=True)
    assert ([kernel.name for kernel in run.results[0].kernels], run.notes) == (["kernel"], ())
    with Child([sys.executable, "-S", "-c", "import os; print(*os.environ)"]) as child:
        child.wait()
    assert set(os.environ) - set(child.output.split()) == {"ROCPROFILER_REGISTER_LIBRARY"}


@pytest.mark.parametrize(("profiler", "tries"), [("missing", 0), ("crashes", 1), ("blind", 2)])
def test_a_profiler_that_fails_is_given_up_and_named_once(rocm, profiler, tries):
    rocm.behave(profiler=profiler)
    run = rocm.run("batchnorm", timing=True, seed=[0, 1, 2])
    assert all(result.verdict == "pass" and result.latency for result in run.results)
    notes = [*run.notes, *(note for result in run.results for note in result.notes)]
    assert (rocm.count("profiled"), sum("profiler" in note for note in notes)) == (tries, 1)
