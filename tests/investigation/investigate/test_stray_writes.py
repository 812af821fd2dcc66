"""Native code that changes a tensor that it was not given."""

import shutil
import subprocess
import sys

import pytest

from tests.target import gpu_only

LIBRARY = """
void fill(float *target, long count) { for (long at = 0; at < count; at++) target[at] = 0.5f; }
void fill_each(float **targets, long count) { for (long at = 0; at < count; at++) *targets[at] = 0.5f; }
"""
# The buffer and the weight lie side by side, as an allocator may place them.
PROGRAM = """
import ctypes
kernels, memory = ctypes.CDLL(LIBRARY), zeros(128)
model = nn.Sequential(nn.Linear(8, 8))
scratch, model[0].weight = memory[:64], nn.Parameter(memory[64:].view(8, 8))
x = randn(4, 8).sin()
CALL
print(model(x).sum().item())
"""
FILL = "kernels.fill(ctypes.c_void_p(scratch.data_ptr()), ctypes.c_long({}))"
THROUGH_A_TABLE = (
    "table = tensor([model[0].weight.data_ptr()]); "
    "kernels.fill_each(ctypes.c_void_p(table.data_ptr()), ctypes.c_long(1))"
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if sys.platform == "win32" or not shutil.which("cc"):
        pytest.skip("it needs a C compiler")
    library = tmp_path_factory.mktemp("native") / "kernels.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=LIBRARY, text=True, check=True
    )
    return lambda call: PROGRAM.replace("LIBRARY", repr(str(library))).replace("CALL", call)


def test_a_write_beyond_a_buffer_is_named_with_its_lines_and_its_victim(watched, program):
    found = watched(program(FILL.format(72)))
    culprit = found.culprit
    assert (found.outcome, culprit.how, culprit.op, culprit.owner) == (
        "kernel",
        "stray",
        "kernels.fill",
        "kernels",
    )
    assert culprit.facts == {"tensor": "0.weight", "intact_after": "work.py:5"}
    assert culprit.site.line == "work.py:6" and not found.blames_pytorch
    assert "changes a tensor that it was not given: 0.weight" in repr(found)


@pytest.mark.parametrize("call", [FILL.format(64), THROUGH_A_TABLE], ids=["in bounds", "through a table"])
def test_a_write_to_what_was_given_is_no_fault_but_is_not_judged(watched, program, call):
    found = watched(program(call))
    assert (found.culprit, found.state) == (None, "incomplete") and "kernels.fill" in found.unseen[0], found


def test_compiled_code_that_calls_a_library_compiles_nothing_of_the_recorder(watched, program):
    call = f"""
def step(x):
    x = x.cos()
    {FILL.format(64)}
    return x.exp()
frames = torch._dynamo.utils.counters["frames"]
before = frames["total"]
torch.compile(step, backend="eager")(x)
print(frames["total"] - before)
"""
    found = watched(program(call), before="import torch._dynamo")
    assert "kernels.fill" in found.unseen[0] and int(watched.printed.split()[-2]) < 5, watched.printed


@gpu_only
@pytest.mark.on_device
@pytest.mark.needs("triton")
def test_a_triton_kernel_without_its_mask_spoils_the_next_layer(investigate):
    source = """
        import torch, triton, triton.language as tl
        @triton.jit
        def clear(target, BLOCK: tl.constexpr):
            tl.store(target + tl.arange(0, BLOCK), 0.0)
        torch.cuda.set_device(DEVICE)
        scratch = torch.ones(128, device=DEVICE)
        model = torch.nn.Sequential(torch.nn.Linear(16, 16)).to(DEVICE)
        clear[(1,)](scratch, 256)
        print(model(scratch.view(8, 16)).sum().item())
    """
    found = investigate(source)
    assert (found.culprit.how, found.culprit.facts["tensor"]) == ("stray", "0.weight"), found
    assert found.culprit.site.line == "train.py:8" and "issue.md" not in found.files
