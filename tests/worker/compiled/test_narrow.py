"""Narrowing a wrong compiled call down, for a fault in each stage. One process serves all these tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import rocmlab
from rocmlab.model.narrowing import Narrowing
from tests import target

pytestmark = [
    pytest.mark.on_device,
    pytest.mark.skipif(sys.platform == "win32", reason="the cases are forks"),
]

CASES = Path(__file__).with_name("narrowed_cases.py")
VMAP = (
    "_vmap_increment_nesting",
    "_add_batch_dim",
    "mul",
    "cos",
    "_remove_batch_dim",
    "_vmap_decrement_nesting",
)
# The stage, the step, and the operations that are left.
FOUND = {
    "in_a_lowering": ("inductor", "aten.bmm.default", ("bmm",)),
    "in_a_pass_that_runs_twice": ("inductor", "remove_noop_ops", ("bmm",)),
    "in_a_decomposition_of_the_backward_pass": ("decompositions", "aten.tanh_backward.default", ("tanh",)),
    "in_aot_autograd_after_a_break_under_autocast": ("aot_autograd", "", ("cos",)),
    "in_writes_to_inputs_that_share_memory": ("aot_autograd", "", ("mul_",)),
    "in_a_copy_that_shares_memory": ("decompositions", "aten.repeat.default", ("repeat",)),
    "inside_vmap": ("aot_autograd", "", VMAP),
    "only_with_the_real_values": ("decompositions", "aten.nan_to_num.default", ("nan_to_num",)),
    "inside_a_checkpoint": ("aot_autograd", "", ()),
    "in_dynamo_with_no_tensor": ("dynamo", "", ()),
    "in_a_guard": ("guards", "", ()),
    "in_the_programs_backend": ("backend", "", ("cos",)),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("narrowed")


@pytest.fixture(scope="module")
def narrowed(pool, folder):
    """What was learnt of each case. The compiler's cache has the state of a bisection of the user's own."""
    (folder / "cache/bisect").mkdir(parents=True)
    (folder / "cache/bisect/notes.txt").touch()
    names = [*FOUND, "in_the_cache", "out_of_time"]
    env = {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or each fork would start workers of its own
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a fork cannot use a GPU that its parent has asked for
        "PYTHONPATH": str(Path(rocmlab.__file__).parents[1]),
    }
    command = [pool.python, CASES, folder, target.device(), *names]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    files = {name: folder / name / "narrowing.json" for name in names}
    assert [name for name, file in files.items() if not file.exists()] == [], done.stderr
    return {name: Narrowing.from_json(file.read_text(encoding="utf-8")) for name, file in files.items()}


@pytest.mark.parametrize("name", FOUND)
def test_the_stage_the_step_and_the_line_are_found(narrowed, name):
    known = narrowed[name]
    assert (known.is_finished, known.errors, known.failures) == (True, (), known.repeats), known
    assert (known.stage, known.step, known.needed) == FOUND[name], known
    assert [line.text.rpartition("# ")[2] for line in known.lines] == [name], known


def test_a_step_of_the_compiler_is_turned_off_by_itself(narrowed):
    assert {name: known.fix.words for name, known in narrowed.items() if known.fix} == {
        "in_a_lowering": "Have inductor call the eager kernel of aten.bmm.default",
        "in_a_pass_that_runs_twice": "Turn off inductor's pass remove_noop_ops",
        "in_a_decomposition_of_the_backward_pass": "Do not decompose aten.tanh_backward.default",
        "in_a_copy_that_shares_memory": "Do not decompose aten.repeat.default",
        "only_with_the_real_values": "Do not decompose aten.nan_to_num.default",
        "in_the_cache": "Set torch._inductor.config.fx_graph_cache = False",
    }


def test_the_graph_may_break_at_an_inner_function_only(narrowed):
    (inner,) = narrowed["in_a_decomposition_of_the_backward_pass"].inner_functions
    assert inner.endswith("activation")
    assert narrowed["in_a_lowering"].inner_functions == ()


def test_a_script_has_of_the_program_only_what_the_fault_needs(narrowed):
    scripts = {name: known.script for name, known in narrowed.items() if known.script}
    assert scripts.keys() == FOUND.keys() - {"in_the_programs_backend"}, narrowed
    assert [name for name, script in scripts.items() if script.tensors] == ["only_with_the_real_values"]
    private = [name for name, script in scripts.items() if script.is_private]
    assert private == ["inside_a_checkpoint", "in_dynamo_with_no_tensor", "in_a_guard"]
    assert "part" not in scripts["in_writes_to_inputs_that_share_memory"].text.partition("def run")[0]
    assert "backend of the program's own" in narrowed["in_the_programs_backend"].no_script


def test_stale_code_is_told_from_a_compiler_that_is_wrong(narrowed):
    known = narrowed["in_the_cache"]
    assert (known.stage, known.script, known.no_script) == ("cache", None, "compiled anew, the call is right")


def test_with_no_time_nothing_is_claimed(narrowed):
    known = narrowed["out_of_time"]
    assert (known.is_finished, known.ran_out_of_time, known.compilations) == (True, True, 0)
    assert (known.stage, known.lines, known.fix, known.script) == ("", (), None, None)


def test_the_bisector_keeps_out_of_the_users_cache(narrowed, folder):
    assert [file.name for file in folder.rglob("*.txt")] == ["notes.txt"]
