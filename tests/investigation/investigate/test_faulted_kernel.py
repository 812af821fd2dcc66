"""A GPU's memory fault, with a stand-in for ROCm's runtime and for its debug agent."""

import sys

import pytest

from rocmlab.investigation.investigate import runs, steps
from rocmlab.investigation.program import debug_agent, run
from tests import target
from tests.ops.planting import around_kernel

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the agent exists only there"),
    pytest.mark.skipif(target.IS_DEVICE_RUN, reason="a real runtime would load the stand-in"),
]
FAULT = """
options = dict(word.partition("=")[::2] for word in os.environ.get("ROCM_DEBUG_AGENT_OPTIONS", "").split())
if os.path.isfile(os.environ.get("HSA_TOOLS_LIB", "")):
    assert "--save-code-objects" not in options and os.environ["HSA_DISABLE_COREDUMP_ON_EXCEPTION"] == "1"
    with open(options["--output"].replace("%p", str(os.getpid())), "w") as output:
        output.write({output!r})
    if "error" in {output!r}:
        os.abort()
os.write(2, b"Memory access fault by GPU node-1 on address 0x7f.\\n")
os.abort()
"""
WAVE = (
    "wave_1: pc=0x7f10 (kernel_code_entry=0x7f00 <void at::gelu_kernel<float>(float*)>) "
    "(stopped, reason: MEMORY_VIOLATION)\n\nscalar registers:\n    s0: 0badf00d\n"
)


@pytest.fixture
def faulting(investigate, plant, monkeypatch, tmp_path_factory):
    """Investigates a program that has run ahead of its GPU, as far as the culprit. Also returns its runs."""
    rocm, made, run_program = tmp_path_factory.mktemp("rocm"), [], runs.run_program
    (rocm / "lib").mkdir()
    (rocm / "lib" / debug_agent.LIBRARY).touch()
    monkeypatch.setenv("ROCM_PATH", str(rocm))
    monkeypatch.setenv("ROCM_DEBUG_AGENT_OPTIONS", "--save-code-objects")
    monkeypatch.setattr(debug_agent, "_WSL_GPU", rocm / "dxg")
    monkeypatch.setattr(run, "_ran_ahead", lambda watch, journals: not watch.waits)
    monkeypatch.setattr(runs, "run_program", lambda *args: made.append(args[1]) or run_program(*args))
    for step in ("fix_each_fault", "search_switches"):
        monkeypatch.setattr(steps, step, lambda investigator, state: state)

    def start(output):
        plant(around_kernel("gelu.default", f"exec({FAULT.format(output=output)!r})"))
        found = investigate("import torch\ntorch.nn.functional.gelu(torch.randn(8))", yes=True)
        assert found.culprit.op == "aten.gelu.default"
        return found, ["HSA_TOOLS_LIB" in change.env for change in made]

    return start


def test_the_run_that_waits_for_each_kernel_also_names_it(faulting, tmp_path):
    found, under_agent = faulting(WAVE)
    assert under_agent == [False, True]
    assert found.to_dict()["kernel"]["name"] == "void at::gelu_kernel<float>(float*)"
    assert "at::gelu_kernel<float>" in found.files["issue.md"].read_text()
    assert "never been tried on an AMD GPU" in repr(found)
    for path in filter(lambda path: path.is_file() and "planted" not in path.parts, tmp_path.rglob("*")):
        assert b"0badf00d" not in path.read_bytes() and b"HSA_TOOLS_LIB" not in path.read_bytes(), path


def test_a_run_that_the_agent_has_ended_explains_nothing(faulting):
    found, under_agent = faulting("rocm-debug-agent: error: unable to attach\n")
    assert under_agent == [False, True, False] and "unable to attach" in repr(found)
