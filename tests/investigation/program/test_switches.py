import json
from dataclasses import replace

import pytest

import rocmlab
from rocmlab.diagnosis.known_failures import known_failure
from rocmlab.engine.stop import Stop
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.search.result import workaround_from
from rocmlab.investigation.search.trials import PlainTrials, TrialLog
from rocmlab.knowledge.switches import switch_grid, switch_value, switches, why_switch_is_inapplicable
from rocmlab.knowledge.variables import find_variable
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.ops import operators
from rocmlab.views.remarks import remarks_on

EVERY = [(name, word) for name, switch in switches().items() for word in switch.words(1)]


@pytest.mark.parametrize(("name", "word"), EVERY)
def test_the_data_names_only_what_exists(name, word):
    switch, value = switches()[name], switch_value(name, word)
    assert set(switch.ops) <= operators().keys()
    assert all(known_failure(id) for id in switch.failures)
    assert value.env or value.code or value.arguments or value.removes
    assert not any(find_variable(n) and find_variable(n).refusal(n, text) for n, text in value.env.items())


def test_the_lines_of_each_switch_leave_it_in_force(check):
    for name, word in EVERY:
        value = switch_value(name, word)
        if value.code and name != "blas":  # its line waits for a GPU
            holds = "".join(f"{held}\n" for held in switches()[name].holds)  # each exists
            lines = f"{value.code}\nassert {value.in_force or True}\n{holds}"
            assert check("matmul", shape="2x2x2", fault=lines).results[0].verdict == "pass", (name, word)


def test_the_recorded_llama_shows_the_cost_of_the_math_backend():
    frame = rocmlab.load("recorded:h100-llama").frame.set_index(["DTYPE", "attention", "tf32"])
    assert frame.verdict["float32", "flash", "off"] == "unsupported"
    assert (
        frame.gpu_peak_bytes["bfloat16", "math", "off"] > 4 * frame.gpu_peak_bytes["bfloat16", "flash", "off"]
    )


def test_values_are_read_as_people_write_them():
    given = ["vendor=ON, 0", "compile=on,off gpu=1,none", "vendor=default"]
    assert switch_grid(" ".join(given[1:])) == {
        "compile": ["default", "off"],
        "gpu": ["1", "none"],
        "vendor": ["default"],
    }
    assert switch_grid(given[::2]) == {"vendor": ["on", "off", "default"]}
    assert switch_grid({"tf32": [True, False, None], "gpu": 0}) == {
        "tf32": ["on", "off", "default"],
        "gpu": ["0"],
    }
    assert switch_grid("vendor=on comfyui.vae=FP32,bf16")["comfyui.vae"] == ["fp32", "bf16"]


@pytest.mark.parametrize("variable", ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_a_gpu_is_numbered_among_those_that_are_visible(monkeypatch, variable):
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert switch_value("gpu", "3").env["HIP_VISIBLE_DEVICES"] == "3"
    monkeypatch.setenv(variable, "2, 3")
    assert switch_value("gpu", "1").env == {"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "3"}
    assert set(switch_value("gpu", "2").env.values()) == {"-1"}
    with pytest.raises(LabError, match="no GPU 2: the environment shows only 2,3"):
        expand(Program("train.py"), switches="gpu=2")


CHOOSES_BLAS = """
    import torch
    print(asked)
    for queued, _ in torch.cuda._queued_calls:  # as the GPU starts
        if queued.__name__ == "<lambda>":
            queued()
    print(asked)
"""


@pytest.mark.parametrize(("word", "later"), [("rocblas", "['Cublas']"), ("hipblaslt", "[]")])
def test_the_blas_library_is_not_chosen_before_the_gpu_starts(runner_of, plant, word, later):
    plant(
        "import builtins; builtins.asked = []\n"
        "torch._C._set_blas_preferred_backend = lambda backend: asked.append(backend.name)"
    )
    made = runner_of(CHOOSES_BLAS)
    result = made.run(expand(made.session.program, switches={"blas": word})[0], CaseOptions())
    assert result.details["stdout"].split() == ["[]", later], result.log


def test_where_a_switch_applies():
    radeon = Machine(kind="rocm", os="Windows 11")
    assert why_switch_is_inapplicable("sdma", "off", radeon) == "it applies only on Linux"
    assert why_switch_is_inapplicable("sdma", "off", replace(radeon, os="Linux 6.8")) == ""
    assert why_switch_is_inapplicable("attention", "cudnn", radeon) == "it applies only on CUDA"


UNDOING = """
    import json, os
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.set_flags(True)  # as `with cudnn.flags(enabled=True)` does
    torch.backends.mkldnn.set_flags(True)
    torch.backends.cudnn.deterministic = True
    q = torch.randn(1, 2, 8, 8, dtype=torch.bfloat16, requires_grad=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.profiler.profile(record_shapes=True) as seen:
        y = torch.nn.functional.scaled_dot_product_attention(q, q, value=q, is_causal=True)
    (call,) = (e for e in seen.events() if e.name.startswith("aten::_scaled_dot"))
    compiled = torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")()
    print(json.dumps([
        torch.get_num_threads(), torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled(),
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32,
        torch.backends.cudnn.deterministic, call.name.rpartition("_")[2], str(y.dtype), compiled,
    ]))
"""


@pytest.mark.parametrize("python", ["own", "torch23"])
def test_a_script_cannot_undo_a_switch_and_its_own_variables_still_work(runner_of, python, request):
    made = runner_of(UNDOING)
    if python != "own":
        made = replace(made, build=replace(made.build, python=request.getfixturevalue(python)))
    thrown = "vendor=off tf32=off attention=math attention_dtype=float32 compile=off"
    result = made.run(expand(made.session.program, {"OMP_NUM_THREADS": 3}, thrown)[0], CaseOptions())
    assert result.verdict == "pass", result.log
    expected = [1, False, False, False, False, True, "math", "torch.bfloat16", False]
    assert json.loads(result.details["stdout"]) == expected
    assert "The program sets OMP_NUM_THREADS itself" in result.notes[0]


def test_lines_to_paste_hold_a_switch_only_where_the_script_undoes_it(runner_of):
    source = rocmlab.example("flash_only").read_text(encoding="utf-8")

    def snippet(source):
        made = runner_of(source)
        log = TrialLog(PlainTrials(made, expand(made.session.program)[0], 120), Stop())
        log.run("", math := Change("Math", switches={"attention": "math"}))
        return workaround_from(log, math).snippet

    assert "hold" not in snippet("import torch")
    pasted = runner_of(source.replace("import torch\n", "import torch\n" + snippet(source)))
    assert pasted.run(expand(pasted.session.program)[0], CaseOptions()).verdict == "pass"


def test_attention_in_float32_rounds_only_once(check):
    lines = switch_value("attention_dtype", "float32").code + (
        "q = torch.randn(1, 2, 64, 16).bfloat16()\n"
        "wide = attention(q.float(), q.float(), q.float()).bfloat16()\n"
        "assert torch.equal(torch.nn.functional.scaled_dot_product_attention(q, q, q), wide)\n"
        "assert not torch.equal(attention(q, q, q), wide)\n"
        "with torch.autocast('cpu'):\n"
        "    assert torch.equal(torch.nn.functional.scaled_dot_product_attention(*[q.float()] * 3), wide)\n"
    )
    run = check("attention", dtype="bfloat16", mask="none,padding", shape="1x2x8x8", fault=lines)
    assert [result.verdict for result in run.results] == ["pass", "pass"]


def test_a_backend_that_declines_the_call_is_no_finding(trial):
    source = "import torch; q = torch.ones(2, 2); torch.nn.functional.scaled_dot_product_attention(q, q, q)"
    result = trial(source, switches="attention=flash")
    assert (result.verdict, result.message[:32]) == ("unsupported", "attention=flash does not suit it")


def test_a_switch_that_this_build_refuses_is_no_finding(trial, plant):
    plant("del torch.backends.cuda.enable_math_sdp")
    result = trial("import torch", switches="attention=math")
    assert (result.verdict, result.message[:33]) == ("unsupported", "this build refuses attention=math")


def remarks(runner_of, source, machine=None, **toggles):
    made = runner_of(source)
    made = replace(made, build=replace(made.build, machine=replace(made.build.machine, **machine or {})))
    results = tuple(made.run(case, CaseOptions()) for case in expand(made.session.program, **toggles))
    return [line for line in remarks_on(RunRecord((made.build.machine,), results)) if "A pass" not in line]


def test_a_run_says_which_switches_changed_nothing(runner_of, plant):
    assert remarks(runner_of, "pass", switches="sdma=on,off vendor=off", env="HSA_XNACK=0,1") == [
        "HSA_XNACK is ignored by this build: read only on ROCm.",
        "sdma=on,off changed nothing: it applies only on ROCm.",
        "vendor=off changed nothing: the program did not get as far as importing torch.",
    ]
    plant("torch.backends.cuda.preferred_blas_library = lambda *_: torch._C._BlasBackend.Cublas")  # RDNA 2
    assert remarks(runner_of, "import torch", {"kind": "rocm"}, switches="vendor=on blas=hipblaslt") == [
        "vendor=on changed nothing: it was so already.",
        "blas=hipblaslt changed nothing: torch did not take it.",
    ]


def test_the_verdicts_overrule_the_tables(runner_of):
    assert (
        remarks(runner_of, "import os; assert os.environ['HSA_ENABLE_SDMA'] == '0'", switches="sdma=on,off")
        == []
    )


def test_the_operators_that_it_uses_are_seen_in_any_thread_and_mode(runner_of):
    source = """
        import threading, torch
        def work():
            with torch.inference_mode():
                x = torch.nn.Conv2d(2, 2, 1)(torch.ones(1, 2, 4, 4))
                torch.nn.functional.scaled_dot_product_attention(x, x, x)
        thread = threading.Thread(target=work); thread.start(); thread.join()
        torch.nn.Linear(2, 2)(torch.ones(3, 2)).sum().backward()
    """
    made = runner_of(source)
    used = made.operators_used(expand(made.session.program)[0], CaseOptions())
    assert used == ["aten", "attention", "conv", "matmul"]
