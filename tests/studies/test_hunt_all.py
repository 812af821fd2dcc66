import pytest

import rocmlab
from rocmlab.engine.pool import Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.sweep import sweep
from rocmlab.engine.workers import CaseOptions
from rocmlab.model.errors import LabError
from rocmlab.studies import hunt_all
from tests.ops.planting import in_kernel
from tests.probes import has_fault

FEW_ENTRIES = """
import sys
class Few:
    def find_spec(self, name, path, target=None):
        if name == "torch.testing._internal.common_methods_invocations":
            sys.meta_path.remove(self)
            from importlib.util import find_spec
            spec = find_spec(name)
            run = spec.loader.exec_module
            def run_and_cut(module):
                run(module)
                few = ("tanh", "nn.functional.gelu", "sinh")
                module.op_db[:] = [entry for entry in module.op_db if entry.name in few]
            spec.loader.exec_module = run_and_cut
            return spec
sys.meta_path.insert(0, Few())
"""


def test_a_quick_hunt_covers_400_operators_and_finds_only_known_faults(cli, pool, tmp_path):
    ran = cli("hunt", "all", "--quick", "--out", "all.jsonl")
    assert ran.returncode in (0, 1), ran.stderr
    study = rocmlab.hunt("all", run=tmp_path / "all.jsonl")
    assert ran.returncode == bool(study.findings)
    assert study.text in ran.stdout
    judged = {r.case["function"].split(".")[1] for r in study.results if r.case.op == "aten" and r.checks}
    assert len(judged) >= 400 and f"{len(judged)} ATen operators were judged" in study.text
    assert "_softmax_backward_data" in judged
    assert not [
        (r.case.label(), r.message) for r in study.results if r.is_own_error or (r.is_serious and not r.known)
    ]
    faults = (
        "cpu-layernorm-16-bit-sums",
        "cpu-groupnorm-channels-last-variance",
        "cpu-attention-swallows-nan",
        "matrix-exp-16-bit",
    )
    assert {result.known.id for result in study.serious} >= {
        fault for fault in faults if has_fault(pool, fault)
    }


def test_a_crash_costs_one_case(plant, monkeypatch):
    monkeypatch.setattr(hunt_all, "DTYPES", ("float32",))
    plant(FEW_ENTRIES + in_kernel("tanh", "__import__('os').abort()"))
    with Pool() as pool:
        collected = hunt_all.collect(pool, pool.machines("cpu")[0], {}, False, CaseOptions())
        run = sweep(collected.cases, local_runners(pool, collected.cases, "cpu"), CaseOptions(timing=False))
    verdicts = {(result.case["function"], result.verdict) for result in run.results}
    assert {name for name, verdict in verdicts if verdict == "crash"} == {"aten.tanh.default"}
    assert {("aten.sinh.default", "pass"), ("aten.gelu_backward.default", "pass")} <= verdicts
    assert "A float32 sample of tanh ended its process" in collected.notes[0]


def test_it_says_that_numpy_is_missing(plant):
    plant("import sys; sys.modules['numpy'] = None")
    with pytest.raises(LabError, match="needs numpy"):
        rocmlab.hunt("all", quick=True)


def test_the_recorded_gpu_hunt_is_a_map_whose_serious_findings_are_all_listed():
    study = rocmlab.hunt("all", run="recorded:h100-hunt-all")
    assert study.serious and all(result.known for result in study.serious)
    assert {"cuda-interpolate-16-bit-backward", "matrix-exp-16-bit"} <= {r.known.id for r in study.serious}
    row = next(line for line in study.text.splitlines() if line.startswith("aten.linalg_matrix_exp"))
    assert row.count("wrong") == 2 and "pass" in row
