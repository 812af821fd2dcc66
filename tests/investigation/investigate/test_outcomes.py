"""Each outcome, with nothing planted unless the test says so."""

import os
import signal
import sys

import pytest

import rocmlab
from rocmlab.investigation.investigate.answer import CUT_GAP
from rocmlab.model.status import NOTHING_CHECKED
from tests.ops.planting import around_kernel

OVERFLOWS = """
    import torch
    from torch import nn
    class Norm(nn.Module):
        def forward(self, x):
            return x / x.square().mean(-1, keepdim=True).sqrt()
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)), Norm(), nn.Linear(16, 2))
    for layer in model[:3]:
        layer.weight.data *= 14
    with torch.no_grad():
        print(model.to(DEVICE).half()(torch.randn(4, 16).to(DEVICE).half()).float().std(0).mean().item())
"""


@pytest.mark.quick
@pytest.mark.on_device
def test_a_float16_overflow_is_mended_by_a_wider_layer(investigate, python):
    found = investigate(OVERFLOWS)
    assert (found.outcome, found.culprit.site.module, found.culprit.site.line) == (
        "overflow",
        "3",
        "train.py:5",
    )
    growth = found.culprit.growth
    sizes = dict(growth.trail)
    assert sizes["0"] < sizes["1"] < sizes["2"] and growth.true == pytest.approx(sizes["2"] ** 2)
    assert (found.workaround.change, found.workaround.proven) == ("Run the layer 3 in float32", True)
    assert float(python("out/fixed.py")) > 0.1 > float(python("train.py"))
    assert "issue.md" not in found.files
    assert rocmlab.load("out/run.jsonl").state == "serious"  # though every kernel was right


@pytest.mark.parametrize(
    ("line", "op", "said"),
    [
        ("torch.nn.Linear(3, 4)(torch.ones(2, 5))", "aten.addmm.default", "cannot be multiplied"),
        ("torch.ones(6).view(4, 2)", "aten.view.default", "invalid for input of size 6"),
        ("torch.load('missing.pt')", None, "FileNotFoundError"),
    ],
)
def test_the_programs_own_error(investigate, line, op, said, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    found = investigate(f"import torch\ntorch.ones(2).exp()\n{line}", tmp_path / "train.py", cwd="elsewhere")
    assert (found.outcome, found.culprit and found.culprit.op, found.workaround) == ("script", op, None)
    what, where, *_ = found.to_dict()["answer"]
    assert said in what and where.startswith("train.py:3")


@pytest.mark.torch_fault("cpu-layernorm-16-bit-sums")
def test_the_real_bfloat16_layer_norm_fault(investigate, python):
    found = investigate("""
        import torch
        from torch import nn
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64)).bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        (model(torch.randn(4096, 16).bfloat16()).float() - 4).abs().sum().backward()
        optimizer.step()
        print(model[1].bias.grad.float().mean().item())
    """)
    assert (found.outcome, found.culprit.op, found.culprit.backward) == ("kernel", "layernorm", True)
    assert (found.culprit.site.module, found.workaround.proven) == ("1", True)
    assert float(python("out/fixed.py")) == pytest.approx(-4096, rel=2**-7)


def test_a_sound_program_is_healthy_and_one_without_calls_is_not(investigate):
    found = investigate("import torch\nprint(torch.randn(8, 8).softmax(1).sum())")
    assert (found.outcome, found.culprit, found.coverage["unjudged"]) == ("healthy", None, 0)
    assert {*found.files} == {"run.jsonl", "report.html"}
    nothing = investigate("print(1)", overwrite=True)
    assert (nothing.outcome, nothing.gaps) == ("unknown", (NOTHING_CHECKED,))
    assert "rl-good" not in nothing.view().parts[0]


def test_a_known_fault_of_the_installation(investigate):
    source = "raise RuntimeError('HIP error: no kernel image is available for execution on the device')"
    found = investigate(source, search_seconds=1)
    assert found.outcome == "setup" and found.diagnosis.findings


def test_what_no_call_explains_goes_to_the_search_over_switches(investigate, short_proof, python):
    found = investigate("""
        import os, torch
        torch.ones(4).exp()
        if torch.get_num_threads() > 1:
            os.abort()
    """)
    assert (found.outcome, found.culprit, found.workaround.proven) == ("unknown", None, True)
    assert found.call_summary.judged == 2 and "Ruled out" in repr(found)
    python("out/fixed.py")


@pytest.mark.parametrize(("line", "took_memory"), [("raise KeyError", False), ("torch.empty(1 << 50)", True)])
def test_a_failure_that_only_the_watching_causes_is_not_laid_on_the_program(investigate, line, took_memory):
    found = investigate(f"import torch\nif torch._C._len_torch_dispatch_stack():\n    {line}")
    assert (found.outcome, found.culprit, found.to_dict()["faults"]) == ("unknown", None, [])
    assert (found.fails_only, found.watching_took_memory) == ("watched", took_memory)


def test_a_crash_while_an_input_is_read_is_laid_on_the_call(investigate):
    source = """
        import torch
        nowhere = torch._C._construct_storage_from_data_pointer(4096, torch.device("cpu"), 1024)
        torch.empty(0).set_(nowhere).sin()
    """
    found = investigate(source, search_seconds=1)
    assert (found.culprit.op, found.culprit.how, found.culprit.site.line) == (
        "aten.sin.default",
        "crash",
        "train.py:3",
    )
    assert found.reran_without_judging


def test_slow_tells_first_calls_from_later_ones(investigate, plant):
    first = "x.shape not in (seen := torch.__dict__.setdefault('seen', set())) and not seen.add(x.shape)"
    plant(around_kernel("gelu.default", "import time; time.sleep(1)", first))
    source = "import torch\nfor n in 3 * [1, 2, 3]:\n    torch.nn.functional.gelu(torch.ones(n)).exp()"
    found = investigate(source, slow=True, search_seconds=1)
    top = found.call_summary.times[0]
    assert (found.outcome, found.culprit.op, top.shapes, top.calls) == ("slow", "aten.gelu.default", 3, 9)
    assert top.first_s >= 3 and "3 shapes" in repr(found)


COMPILED = """
    import torch
    def broken(graph, inputs):
        raise RuntimeError("no kernel could be generated")
    y = torch.compile(lambda x: x.sin() + 1, backend=broken)(torch.ones(3))
    assert y.isfinite().all()
"""


def test_a_compiler_that_fails_is_tried_without(investigate, short_proof, python):
    found = investigate(COMPILED)
    assert (found.outcome, found.culprit.op, found.workaround.proven) == ("kernel", "torch.compile", True), (
        found
    )
    python("out/fixed.py")


def test_an_overflow_in_compiled_code_is_laid_on_its_own_call(investigate):
    source = """
        import torch
        @torch.compile(backend="aot_eager")
        def scaled(x):
            y = x.sin() + 300
            return y * y
        print(scaled(torch.ones(3, dtype=torch.float16, device=DEVICE)))
    """
    found = investigate(source, search_seconds=1)
    assert (found.outcome, found.culprit.op, found.culprit.site.line) == (
        "overflow",
        "aten.mul.Tensor",
        "train.py:5",
    ), found


def test_compiled_code_that_is_given_a_nan_is_judged(watched):
    work = """
        def forgetful(graph, inputs):
            return lambda x: (x + 1,)
        cleaned = torch.compile(lambda x: x.nan_to_num() + 1, backend=forgetful)
        print(cleaned(tensor([1.0, float("nan")])))
    """
    found = watched(work)
    assert (found.outcome, found.culprit.work, found.culprit.how) == ("kernel", "compiled", "wrong"), found
    for search in (rocmlab.shrink, rocmlab.workaround):
        with pytest.raises(rocmlab.LabError, match="runs only inside its program"):
            search(found.run)


def test_an_answer_says_which_compiled_functions_were_judged_only_by_their_graphs(watched):
    work = """
        def whole(x):
            return x.sin()
        def broken(x):
            x = x.cos()
            torch._dynamo.graph_break()
            return x.exp()
        for function in (whole, broken):
            torch.compile(function, backend="eager")(ones(3))
    """
    (note,) = watched(work).notes
    assert note.startswith("broken") and "whole" not in note and "A fault of Dynamo's would not show" in note


def test_an_old_torch_says_that_compiled_code_ran_eagerly(investigate, torch23):
    source = "import torch\nprint(torch.compile(lambda x: x.sin() + 1, backend='eager')(torch.ones(3)))"
    found = investigate(source, python=torch23)
    assert found.state == "incomplete" and "eager" in found.call_summary.unseen


ENDLESS = """
    import os, signal, sys, torch
    torch.ones(4).exp()
    if sys.argv[1:]:
        os.kill(int(sys.argv[1]), signal.SIGINT)
    while True:
        torch.ones(4).exp()
"""


@pytest.mark.parametrize("how", ["calls", "Ctrl-C"])
def test_a_program_that_is_cut_short_is_not_green(investigate, how):
    if how == "Ctrl-C" and sys.platform == "win32":
        pytest.skip("Ctrl-C cannot be sent to one process")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        found = investigate(ENDLESS, **({"calls": 50} if how == "calls" else {"args": [os.getpid()]}))
    finally:
        signal.signal(signal.SIGINT, before)
    assert (found.outcome, found.gaps[0]) == ("unknown", CUT_GAP) and "not checked" in repr(found)
    assert "rl-good" not in found.view().parts[0] and found.run.ending is None
    assert rocmlab.load("out/run.jsonl").state == "incomplete"
    assert how != "calls" or found.coverage["calls"] == 50


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"script": "missing.py"}, "there is no script"),
        ({"out": "train.py"}, "is a file"),
        ({"out": "."}, "exists"),
        ({"calls": 0}, "calls needs"),
        ({"shrink_seconds": -1}, "shrink_seconds must be"),
        ({"env": {"A": [1, 2]}}, "one value"),
        ({"python": "no such python"}, "no such python"),
    ],
)
def test_bad_arguments_are_refused_before_the_program_runs(investigate, options, cause, tmp_path):
    (tmp_path / "fixed.py").write_text("mine", encoding="utf-8")
    with pytest.raises(rocmlab.LabError, match=cause):
        investigate("open('ran', 'w')", **options)
    assert not (tmp_path / "ran").exists() and (tmp_path / "fixed.py").read_text() == "mine"
