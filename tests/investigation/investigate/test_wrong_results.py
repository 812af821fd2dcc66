"""`wrong=True`: whole runs are compared, from a program that only gives a wrong result to its proven fix."""

import gzip
import json
import math

import pytest

import rocmlab
from rocmlab.api.investigate import run_investigation
from rocmlab.investigation.investigate.request import FrontEnd, InvestigateRequest
from tests.cli.in_process import run_main
from tests.ops.planting import around_kernel
from tests.servers import User, write_server
from tests.target import ON_GPU

pytestmark = pytest.mark.on_device


def numbers(text):
    return [float(word) for word in text.split()]


def in_float32(python, tmp_path):
    """What train.py prints when it is rewritten for float32."""
    source = (tmp_path / "train.py").read_text().replace("bfloat16", "float32").replace("float16", "float32")
    return python("-c", source)


def test_the_lines_that_round_too_coarsely_run_in_float32(investigate, python, tmp_path):
    found = investigate(
        """
        import torch
        times = torch.arange(2000, dtype=torch.bfloat16, device=DEVICE)
        gain = torch.ones(2000, 1, dtype=torch.bfloat16, device=DEVICE) * 2
        phases = times[:, None] * 0.37
        wave = phases.sin()
        print(*(gain.T * wave.T @ torch.eye(2000, dtype=torch.bfloat16, device=DEVICE))[0, -40:].tolist())
        """,
        wrong=True,
    )
    assert (found.outcome, found.culprit.op, found.culprit.site.line) == ("precision", "sin", "train.py:5")
    assert found.workaround.proven and found.state == "serious"
    assert found.workaround.change == "Run lines 2, 4 and 5 of train.py in float32"
    assert "issue.md" not in found.files
    # The fix finds its lines by their text, so it outlives an edit above them.
    script = tmp_path / "train.py"
    script.write_text(f"# A comment\n{script.read_text()}")
    assert numbers(python("out/fixed.py")) == pytest.approx(
        [2 * math.sin(0.37 * t) for t in range(1960, 2000)], abs=0.01
    )
    against_float32 = found.to_dict()["compared"][0]
    assert (against_float32["against"], against_float32["parts"]["line"]) == ("float32", "train.py:5")
    assert "they part: sin, train.py:5" in found.files["report.html"].read_text(encoding="utf-8")


ROTARY = """
    import torch
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("speeds", 100 ** -(torch.arange(1, 9) / 16))
        def forward(self, x):
            angles = torch.arange(len(x), device=x.device)[:, None] * self.speeds.float()
            return x * angles.cos().to(x.dtype)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), Rotary(), torch.nn.Linear(8, 8, bias=False))
    model.to(DEVICE, torch.bfloat16)
    print(*model(torch.randn(4000, 8).to(DEVICE, torch.bfloat16))[-40:].flatten().tolist())
"""


def test_a_buffer_that_was_rounded_with_its_model_is_used_as_it_was(investigate, python, tmp_path):
    found = investigate(ROTARY, wrong=True)
    assert (found.outcome, found.culprit.site.module, found.workaround.proven) == ("precision", "1", True)
    assert found.workaround.change == "Run lines 7 and 8 of train.py in float32"
    assert numbers(python("out/fixed.py")) == pytest.approx(numbers(in_float32(python, tmp_path)), abs=0.02)


def test_a_running_sum_that_stalls_is_kept_in_float32(investigate, python):
    found = investigate(
        """
        import torch
        total = torch.zeros(4, dtype=torch.bfloat16, device=DEVICE)
        step = torch.ones(4, dtype=torch.bfloat16, device=DEVICE)
        for _ in range(500):
            total.add_(step)
        print(*total.tolist())
        """,
        wrong=True,
    )
    assert (found.outcome, found.culprit.site.line, found.workaround.proven) == (
        "precision",
        "train.py:5",
        True,
    )
    assert numbers(python("out/fixed.py")) == [500] * 4


@pytest.mark.parametrize(
    ("dtype", "optimizer", "outcome"),
    [("float16", "Adam([w], 0.01)", "overflow"), ("bfloat16", "SGD([w], 0.05)", "precision")],
)
def test_an_optimizer_in_16_bits_gets_float32s_losses(
    investigate, python, tmp_path, dtype, optimizer, outcome
):
    found = investigate(
        f"""
        import torch
        w = torch.nn.Parameter(torch.full((8,), 8.0, dtype=torch.{dtype}, device=DEVICE))
        used = torch.tensor([1, 1, 1, 1, 1, 1, 1, 0], device=DEVICE)
        optimizer = torch.optim.{optimizer}
        for _ in range(20):
            loss = ((w * used).float() - 7 * used).square().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step(); print(loss.item())
        """,
        wrong=True,
    )
    assert (found.outcome, found.workaround.change) == (outcome, "Keep the optimizer's state in float32")
    assert found.workaround.proven
    assert numbers(python("out/fixed.py")) == pytest.approx(numbers(in_float32(python, tmp_path)), rel=0.04)


# It sets no seed, and takes random numbers from Python and from torch, also in 16 bits.
TALKER = """
    import random, sys, torch
    model = torch.nn.Sequential(
        torch.nn.Embedding(500, 160), torch.nn.Linear(160, 160), torch.nn.SiLU(), torch.nn.Linear(160, 500)
    ).to(DEVICE, getattr(torch, sys.argv[1]))
    tokens = torch.tensor([[471, 333, 417]], device=DEVICE)
    with torch.no_grad():
        for _ in range(80):
            logits = model(tokens)[:, -1] * random.uniform(7, 9)
            choice = (logits + 0.1 * torch.randn_like(logits)).softmax(-1).multinomial(1)
            tokens = torch.cat([tokens[:, 1:], choice], 1)
    print(tokens.tolist())
"""


def test_sampling_and_chaos_are_no_alarm(investigate):
    chaos = """
    x = torch.rand(200, device=DEVICE).bfloat16()
    for _ in range(30):
        x = 3.9 * x * (1 - x)
    print(x.tolist(), x.mean().item() - 0.5)
    """
    tie = """
    tied = torch.linspace(0, 1, 5000, device=DEVICE).bfloat16()[None].repeat(2, 1).argmax(1)
    print(model(tied[None] % 500).sum(1).tolist())
    """
    found = investigate(f"\n    import torch{chaos}{TALKER}{tie}", args=["bfloat16"], wrong=True)
    assert (found.outcome, found.gaps, found.workaround) == ("healthy", (), None), found
    against_float32, repeat = found.compared.comparisons
    assert {parting.why for parting in against_float32.partings if parting.results} >= {"drift", "choice"}
    assert "What follows from that could not be compared" in repr(found)
    assert repeat.agreeing == repeat.computed > 500


def test_a_kernel_that_fails_1_time_in_37_is_found_and_fixed(investigate, plant, short_proof):
    plant(around_kernel("silu.default", "y.mul_(1.5)", "calls[0] % 37 == 0"))
    found = investigate(TALKER, args=["float32"], wrong=True)
    assert (found.outcome, found.culprit.op, found.culprit.site.module) == (
        "kernel",
        "aten.silu.default",
        "2",
    )
    assert found.workaround.proven and "float64" in found.workaround.change, found


def test_a_colleagues_trace_shows_the_layer_that_is_wrong_here(
    investigate, plant, tmp_path, monkeypatch, capsys
):
    program = """
        import torch
        model = torch.nn.Sequential(torch.nn.Embedding(500, 160), torch.nn.Linear(160, 160), torch.nn.SiLU())
        model.to(DEVICE)
        for step in range(12):
            x = model[:2](torch.tensor([[471, 333, 417]], device=DEVICE)) + torch.randn(160, device=DEVICE)
            x[0, 0, 0] = step
            print(model[2](x).sum().item())
    """
    healthy = investigate(program, script=str(tmp_path / "train.py"), wrong=True, out="theirs")
    assert healthy.outcome == "healthy" and "--against" in repr(healthy)
    text = gzip.decompress(healthy.files["layers.json.gz"].read_bytes()).decode()
    assert "train" not in text and tmp_path.name not in text and not {"471", "333"} & {*text.split(",")}

    # It is wrong for one input only, each time, in a repeat that the watcher does not sample.
    plant(around_kernel("silu.default", "y.mul_(1.5)", "x.dtype == torch.float32 and (x == 10).any()"))
    monkeypatch.setattr("rocmlab.investigation.investigate.fixing.FaultFixer.fix", lambda fixer: fixer.fault)
    monkeypatch.setattr("rocmlab.investigation.investigate.steps.search_switches", lambda _, state: state)
    found = investigate(program, against="theirs/layers.json.gz")
    assert (found.outcome, found.culprit.op, found.culprit.passes) == ("kernel", "aten.silu.default", 11)

    done = run_main(monkeypatch, capsys, "compare", "theirs", "out/layers.json.gz", "--json")
    parts = json.loads(done.stdout)["compared"][0]["parts"]
    assert (done.returncode, parts["why"], parts["op"], parts["pass"]) == (1, "unexplained", "silu", 11)
    assert parts["inputs_differ"] == 0 and parts["output_differs"] == pytest.approx(1 / 3, abs=0.001)
    assert rocmlab.compare("theirs", "theirs").overall_status.state == "pass"


NOISE = """
import os, torch
def draw(request):
    x = torch.tensor(list(os.urandom(200)), dtype=torch.float32)
    return (x / 255).tanh().exp().sum().item()
"""


def test_a_server_is_asked_once_and_runs_with_different_data_are_no_alarm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    user = User()
    found = run_investigation(
        InvestigateRequest(script=write_server(NOISE), wrong=True), FrontEnd(show_address=user)
    )
    assert (found.outcome, found.state, found.culprit, len(user.threads)) == (
        "unknown",
        "incomplete",
        None,
        1,
    )
    assert "its own repeat was given other numbers from server.py:" in repr(found)


def test_a_healthy_answer_points_to_the_comparison(investigate):
    found = investigate("import torch; print(torch.ones(3, device=DEVICE).exp())")
    assert "investigate it with --wrong" in repr(found) and "layers.json.gz" not in found.files


@pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")
def test_a_gpu_and_the_cpu_draw_the_same_numbers_and_agree(investigate):
    found = investigate(
        """
        import torch
        device = "cuda" if torch.cuda.is_available() else "cpu"
        generator = torch.Generator(device).manual_seed(3)
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, 0.1).to(device)
        for _ in range(3):
            x = torch.randn(9, 2, 64, device=device, generator=generator) + torch.rand(64, device=device)
            print(layer(x).square().sum().item())
        """,
        against="cpu",
    )
    on_cpu = found.compared.comparisons[0]
    assert (found.outcome, on_cpu.other, on_cpu.lasting_parting) == ("healthy", "the run on the CPU", None), (
        found
    )


def test_the_dtype_is_not_blamed_if_it_is_float32s_kernel_that_is_wrong(investigate, plant):
    plant(around_kernel("cos.default", "y.neg_()", "x.dtype == torch.float32"))
    program = "import torch; print(torch.linspace(0, 1, 300, device=DEVICE).bfloat16().cos().tolist())"
    found = investigate(program, wrong=True)
    assert (found.outcome, found.culprit, found.workaround) == ("unknown", None, None), found
    assert "a second run in float32 failed" in repr(found)
