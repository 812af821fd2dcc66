"""Every snippet, pasted into a real model, must change nothing that the model's author can see."""

from dataclasses import replace

import pytest

from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import CaseOptions
from rocmlab.investigation.search.call_candidates import candidates
from rocmlab.knowledge.gpus import dangerous_overrides
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from tests.investigation.planted import Planted
from tests.target import ON_GPU, machine_of, unsound

pytestmark = pytest.mark.on_device

CPU = Machine()
RADEON = Machine(kind="rocm", arch="gfx1031", device_name="AMD Radeon RX 6700 XT", torch="2.9.1", hip="6.4")
NO_KERNELS = "rocBLAS error: Cannot read /rocblas/library/TensileLibrary.dat: No such file or directory"

TRAIN = """
def train(layout, amp):
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3, bias=False, groups=2), nn.ReLU(inplace=True),
        nn.BatchNorm2d(4, affine=False, momentum=None), nn.BatchNorm2d(4, track_running_stats=False),
    ).to(DEVICE, memory_format=layout)
    seen = {}
    for mode in (True, True, False):
        x = torch.randn(4, 3, 8, 8).to(DEVICE, memory_format=layout)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=amp):
            y = model.train(mode)(x)
            seen[f"first {mode}"] = model[0](x)
            model[0](x[0]).sum().backward()
        (y * torch.randn(y.shape).to(DEVICE)).sum().backward()
        seen[f"output {mode}"] = y
    return {**seen, **model.state_dict(), **{f"{n}.grad": p.grad for n, p in model.named_parameters()}}

torch.backends.cudnn.allow_tf32 = False
layouts = torch.contiguous_format, torch.channels_last
settings = [(layout, amp) for layout in layouts for amp in (False, True)]
before = [train(*setting) for setting in settings]
for _ in range(2):  # as when a notebook's cell is run again
    exec(SNIPPET)
for (layout, amp), old in zip(settings, before):
    new = train(layout, amp)
    assert list(new) == list(old)
    for name in old:
        assert new[name].dtype == old[name].dtype, (name, amp)
        strides = old[name].stride(), new[name].stride()
        # torch's own GPU convolution drops channels_last, which a bare switch cannot help. So may MIOpen.
        switched = DEVICE != "cpu" and not torch.backends.cudnn.enabled
        dropped = switched or (torch.version.hip and old[name].is_contiguous())
        assert (dropped and layout == torch.channels_last) or strides[0] == strides[1], (name, amp, strides)
        # In bfloat16 a ReLU near zero may fall the other way, which moves a gradient by a whole term.
        share = 1e-4 if not amp else 0.25 if "grad" in name else 0.05
        assert (new[name] - old[name]).float().norm() <= share * (1 + old[name].float().norm()), (name, amp)
"""


def offered(op, machine, log="", env=None, **axes):
    return candidates(Result(make_case(op, axes, env), "error", log=log), machine)


def cpu_only(*values):
    return pytest.param(*values, marks=pytest.mark.cpu_only)


def code(op, machine, **axes):
    return [candidate for candidate in offered(op, machine, **axes) if not candidate.env]


LAYERS = [
    *code("batchnorm", RADEON, layout="strided", dtype="float16"),
    *code("batchnorm", CPU, buffers="strided")[:2],
    *code("conv", RADEON, layout="strided", dtype="float16"),
    *(candidate for candidate in code("conv", CPU) if "only" in candidate.change),
]


@pytest.mark.parametrize("candidate", LAYERS, ids=lambda candidate: candidate.change)
def test_a_model_trains_as_before(pool, candidate):
    assert "rocmlab" not in candidate.snippet
    assert Planted(pool).complaint(f"SNIPPET = {candidate.snippet!r}\n{TRAIN}") == ""


@pytest.mark.parametrize(
    ("op", "axes"),
    [
        ("batchnorm", {"shape": "6x4", "dtype": "bfloat16", "param_dtype": "same", "layout": "strided"}),
        cpu_only("batchnorm", {"shape": "2x3x4x4x4", "layout": "channels_last", "mode": "eval"}),
        ("batchnorm_stats", {"shape": "4x3x5x5", "dtype": "bfloat16", "layout": "strided"}),
        ("conv", {"shape": "2x4x9", "layout": "channels_last", "transposed": True, "stride": 2}),
        cpu_only("conv", {"shape": "2x4x4x5x6", "layout": "channels_last", "groups": 2, "bias": False}),
        pytest.param("eig", {"shape": "2x4x4", "layout": "column_major"}, marks=pytest.mark.needs("eig")),
        cpu_only("eigvalsh", {"shape": "4x4", "dtype": "complex64"}),
    ],
)
def test_each_snippet_passes_the_judge_on_a_healthy_build(pool, op, axes):
    machine, case = machine_of(pool), make_case(op, axes)
    tried = {
        candidate.change: pool.run(case, machine, CaseOptions(False, prelude=candidate.snippet))
        for candidate in code(op, machine if ON_GPU else CPU, **axes)
    }
    assert not unsound(tried.values()), {change: result.verdict for change, result in tried.items()}


def test_eig_through_the_cpu_keeps_the_named_result(pool):
    for candidate in code("eig", RADEON):
        if "CPU" in candidate.change:
            use = "assert torch.linalg.eig(torch.eye(2, device=DEVICE)).eigenvectors.dtype == torch.complex64"
            assert Planted(pool).complaint(candidate.snippet + use) == ""


@pytest.mark.quick
def test_the_diagnosis_suggests_variables():
    assert {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"} in [
        remedy.env for remedy in offered("conv", RADEON, NO_KERNELS)
    ]


def test_only_variables_that_the_build_reads_are_toggled():
    assert {"MIOPEN_DEBUG_CONV_WINOGRAD": "0"} in [remedy.env for remedy in offered("conv", RADEON)]
    assert not [remedy.env for remedy in offered("conv", CPU) if remedy.env]


@pytest.mark.parametrize(
    ("machine", "value", "refused"),
    [
        (RADEON, "10.3.0", False),
        (RADEON, "11.0.0", True),
        (replace(RADEON, arch="gfx1100"), "11.0.0", True),  # already posing
        (replace(RADEON, arch="gfx1399", device_name="?"), "11.0.0", True),
    ],
)
def test_an_override_must_stay_in_its_generation(machine, value, refused):
    assert bool(dangerous_overrides({"HSA_OVERRIDE_GFX_VERSION": value}, machine)) == refused


def test_a_suggested_override_of_another_generation_is_left_out():
    posing = replace(RADEON, arch="gfx1103")
    assert not any(
        remedy.env.get("HSA_OVERRIDE_GFX_VERSION") for remedy in offered("conv", posing, NO_KERNELS)
    )


SCRIPTED = """
__name__ = "__main__"
for _ in range(2):
    exec(SNIPPET)
model, x = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3)), torch.randn(4, 2, 5, 5)
torch.testing.assert_close(torch.jit.script(model)(x), model(x))
"""


@pytest.mark.cpu_only
@pytest.mark.parametrize("candidate", LAYERS, ids=lambda candidate: candidate.change)
def test_a_model_can_still_be_scripted(pool, candidate):
    assert Planted(pool).complaint(f"SNIPPET = {candidate.snippet!r}\n{SCRIPTED}") == ""


GROUP_NORM = code("groupnorm", Machine(), layout="channels_last", dtype="float16")


@pytest.mark.cpu_only
@pytest.mark.parametrize("candidate", GROUP_NORM, ids=lambda candidate: candidate.change)
def test_a_mended_function_still_pickles_and_runs_on_meta(pool, candidate):
    uses = """
import pickle
norm = pickle.loads(pickle.dumps(torch.nn.functional.group_norm))
with torch.device("meta"):
    assert norm(torch.ones(2, 4, 3, 3), 2).is_meta and torch.nn.GroupNorm(2, 4)(torch.ones(2, 4, 3)).is_meta
"""
    assert Planted(pool).complaint(candidate.snippet + uses) == ""
