"""What holds for every operator: run, hunt, shrink, workaround and script."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rocmlab
from rocmlab.api.results import Run
from rocmlab.engine.runners import local_runners
from rocmlab.engine.sweep import sweep
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.repro.reducer import elements
from rocmlab.investigation.repro.script_text import WRONG, script_source
from rocmlab.investigation.repro.shrink import shrink
from rocmlab.investigation.search.of_call import search_call
from rocmlab.ops import operators
from rocmlab.studies import hunt
from tests.investigation.planted import Planted
from tests.ops.planting import in_call
from tests.target import ON_GPU, machine_of

pytestmark = pytest.mark.on_device

ROOT = Path(rocmlab.__file__).parents[1]
SMALL = {
    "aten": {"function": "addmm", "arguments": "tensor(7), x, tensor(12, 7)", "shape": (9, 12)},
    "attention": {"shape": (2, 4, 9, 8), "kv_heads": 2, "mask": "padding"},
    "batchnorm": {"shape": (4, 3, 5, 5)},
    "batchnorm_stats": {"shape": (4, 3, 5, 5)},
    "conv": {"shape": (2, 4, 6, 6)},
    **{name: {"shape": (2, 6, 6)} for name in ("eig", "eigh", "eigvals", "eigvalsh")},
    "groupnorm": {"shape": (2, 6, 5, 5), "groups": 3},
    "layernorm": {"shape": (3, 4, 20)},
    "matmul": {"shape": (9, 12, 7), "bias": True, "lead": 16},
    "rmsnorm": {"shape": (3, 4, 20)},
}
LISTED = [op.name for op in operators().values() if op.listed]
EACH = [
    pytest.param(op, marks=[pytest.mark.needs("eig")] if op in ("eig", "eigvals") else []) for op in LISTED
]
# Each spares the smallest input, so that shrinking has a threshold to find.
FAULTS = {"scaled": "y *= 1.01", "nan": "y[(-1,) * y.dim()] = torch.nan"}


# Each of these shares its rules for shrinking with another operator.
LIKE_ANOTHER = ("eigvalsh", "eigvals", "rmsnorm")
DISTINCT = [param for param in EACH if param.values[0] not in LIKE_ANOTHER]
# A script compares elements, or measures eigenpairs, or measures eigenvalues. Each way must notice a NaN.
WITH_NAN = ("aten", "attention", "batchnorm", "eigh", "eigvalsh")


def faulty(pool, op, fault="scaled"):
    fault = in_call(op, SMALL[op], FAULTS[fault], when="x.numel() > 2")
    if op == "batchnorm_stats":  # a CPU has no such kernel
        fault = in_call("batchnorm", {}, FAULTS["scaled"]).replace(
            "nn.functional.batch_norm", "batch_norm_stats" if ON_GPU else "batch_norm_update_stats"
        )
    return Planted(pool, fault)


@pytest.mark.quick
def test_every_operator_has_a_row():
    assert sorted(SMALL) == sorted(LISTED)


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        *(pytest.param(*param.values, "scaled", marks=param.marks) for param in EACH),
        *(pytest.param(op, "nan", marks=pytest.mark.cpu_only) for op in WITH_NAN),
    ],
)
def test_its_script_exits_1_exactly_when_the_judge_says_wrong(pool, op, fault):
    healthy, broken = Planted(pool), faulty(pool, op, fault)
    right, wrong = healthy.result(op, **SMALL[op]), broken.result(op, **SMALL[op])
    assert (right.verdict, wrong.verdict, wrong.impact) == ("pass", "wrong", "serious")
    for result in (wrong,) if ON_GPU else (right, wrong):
        text = script_source(healthy.machine, result)
        assert "rocmlab" not in text
        assert not healthy.complaint(text)
        assert WRONG in broken.complaint(text)


@pytest.mark.cpu_only
@pytest.mark.parametrize("op", DISTINCT)
def test_it_shrinks(pool, op):
    broken = faulty(pool, op)
    found = broken.result(op, **SMALL[op])
    shrunk = shrink(broken, broken.machine, found)
    assert shrunk.smallest.verdict == "wrong"
    assert elements(shrunk.smallest.case) <= elements(found.case) / 8
    assert shrunk.nearest.verdict == "pass"


# The other operators' workarounds have tests of their own that run on a GPU.
@pytest.mark.parametrize(
    "op",
    [
        op if op in ("eigh", "groupnorm", "layernorm") else pytest.param(op, marks=pytest.mark.cpu_only)
        for op in LISTED
    ],
)
def test_a_workaround_mends_its_script(pool, op):
    broken = faulty(pool, op)
    found = broken.result(op, **SMALL[op])
    best = search_call(broken, broken.machine, found, first_only=True).workarounds[0]
    assert not broken.complaint(best.snippet + script_source(broken.machine, found))


@pytest.mark.parametrize("op", EACH)
def test_its_hunt_finds_only_known_faults(pool, op):
    machine = machine_of(pool)
    cases = hunt.plan(op, machine, True, 1)
    runners = local_runners(pool, cases, machine.device)
    study = rocmlab.hunt(op, run=Run.of(sweep(cases, runners, CaseOptions(timing=False))))
    assert "Where it looked" in study.text
    assert not [
        (r.case.label(), r.message) for r in study.results if r.is_own_error or (r.is_serious and not r.known)
    ]
    assert any(result.verdict == "pass" for result in study.results)


EVERY_STEP = """
import json, rocmlab
run = rocmlab.run("softmax", shape="6x20", dtype="float32,bfloat16", mode="eval", timing=False)
small = rocmlab.shrink(run)
print(json.dumps({
    "package": rocmlab.__file__,
    "verdicts": [result.verdict for result in run.results],
    "hunt": rocmlab.hunt("softmax").text,
    "smallest": small.results[0].case["shape"],
    "changes": [workaround.change for workaround in rocmlab.workaround(run).workarounds],
    "reproduced": rocmlab.script(small).reproduced,
    "doctor": {check.id: check.answer.status for check in rocmlab.doctor().checks},
}))
"""


def test_the_manuals_operator_goes_through_every_step(tmp_path, plant):
    for folder in ("rocmlab", "data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (text,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/extending.md").read_text("utf-8"), re.M | re.S)
    (tmp_path / "rocmlab/ops/softmax.py").write_text(text, encoding="utf-8")
    plant(
        """
        real = torch.nn.functional.softmax
        torch.nn.functional.softmax = lambda x, dim: real(x, dim) * (1.002 if x.size(-1) > 4 else 1)
        """
    )
    ran = subprocess.run([sys.executable, "-c", EVERY_STEP], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    seen = json.loads(ran.stdout)
    assert os.path.commonpath([seen["package"], tmp_path]) == str(tmp_path)
    assert seen["verdicts"][0] == "wrong"
    assert "rocmlab run softmax" in seen["hunt"]
    assert seen["smallest"] == [5]
    assert seen["changes"][0] == "Compute softmax from plain tensor operations"
    assert seen["reproduced"]
    assert seen["doctor"]["softmax"] == "fail"
