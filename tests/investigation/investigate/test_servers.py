"""A server's user does what fails once. rocmlab notices, and makes the later requests itself."""

import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

import rocmlab
from rocmlab.api.investigate import run_investigation
from rocmlab.investigation.investigate import monitor
from rocmlab.investigation.investigate.request import FrontEnd, InvestigateRequest
from rocmlab.investigation.investigate.watched_trials import WatchedTrials
from tests.ops.planting import around_kernel
from tests.programs import runs_made
from tests.servers import PROMPT, THREADED, User, fetch, write_server

GELU = """
import torch
def draw(request):
    print("drawing", request["prompt"], file=__import__("sys").stderr)
    return torch.nn.functional.gelu(torch.full((4, 4), 9.0)).mean().item()
"""
# Each block overflows float16.
DECODER = """
import time, torch
from PIL import Image
class Block(torch.nn.Module):
    def forward(self, x):
        return x / (x * x).mean().sqrt()
vae = torch.nn.ModuleDict({"first": Block(), "second": Block()})
def decode(blocks=("first", "second"), dtype=torch.float16):
    x, y = torch.full((4,), 900.0, dtype=dtype), 1
    for name in blocks:
        y = y * vae[name](x)
        time.sleep(0.5)
    return Image.new("L", (16, 16), int(100 * y.mean().item()))
"""
# As ComfyUI does, it answers at once, and draws in another thread.
QUEUED = """
import queue, threading
jobs = queue.Queue()
def work():
    while True:
        request = jobs.get()
        try:
            run(request)
        finally:
            jobs.task_done()
threading.Thread(target=work, daemon=True).start()
draw = jobs.put
"""


@pytest.fixture
def show(tmp_path, monkeypatch):
    """Investigates a server, whose user acts whenever it waits for them. Nobody presses Stop."""
    monkeypatch.chdir(tmp_path)

    def investigate(script, user=None, front_end=None, **options):
        user, front_end = user or User(), front_end or FrontEnd()
        front_end.show_address = user
        request = InvestigateRequest(script=script, out="out", shrink_seconds=1, device="cpu", **options)
        found = run_investigation(request, front_end)
        assert len(user.replies) == (0 if "request" in options else 1), found
        return found

    return investigate


def test_a_threaded_server_is_not_cut_short_and_its_last_picture_is_checked(show):
    script = write_server(f"{DECODER}\nrun = lambda request: decode().save('last.png')\n{QUEUED}")
    check = "python -c \"from PIL import Image; assert Image.open('last.png').getpixel((0, 0)) == 100\""
    found = show(script, check=check)
    assert (found.outcome, found.workaround.proven) == ("overflow", True), found
    assert found.picture_before.is_black and not found.picture_after.is_black
    assert Image.open("out/last-run/last.png").getpixel((0, 0)) == 100 and not Path("last.png").exists()
    assert "".join(part for part in found.view().parts if isinstance(part, str)).count("<img") == 2
    assert "<img src" not in found.files["report.html"].read_text(encoding="utf-8").partition("<script")[0]


def test_a_gradio_app_gets_a_fix_from_one_request(show, monkeypatch):
    from gradio_client import Client

    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(Path("__pycache__").absolute()))
    app = "gradio.Interface(lambda prompt: decode(['first']), 'text', 'image', api_name='draw').launch()"
    Path("app.py").write_text(f"import gradio\n{DECODER}\n{app}")

    def act(url):
        client = Client(url, verbose=False)
        try:
            return Image.open(client.predict(PROMPT, api_name="/draw")).convert("L").getpixel((0, 0))
        finally:
            client.close()

    user = User(act)
    found = show("app.py", user, share_pictures=True)
    assert (found.outcome, found.workaround.proven, user.replies) == ("overflow", True, [0]), found
    assert found.picture_before.is_black and not found.picture_after.is_black
    assert found.files["report.html"].read_text(encoding="utf-8").count('<img src="data:image/png') == 2


def test_comfyui_gets_its_own_flag_at_its_own_node(show):
    Path("comfy").mkdir()
    Path("comfy/cli_args.py").write_text('parser.add_argument("--fp32-vae")')
    Path("comfy_execution").mkdir()
    Path("comfy_execution/utils.py").write_text(
        "import contextvars; current_executing_context = contextvars.ContextVar('node')"
    )
    run = """
        import sys, types
        from comfy_execution.utils import current_executing_context
        def run(request):
            current_executing_context.set(types.SimpleNamespace(node_id="8"))
            decode(["first"], torch.float32 if "--fp32-vae" in sys.argv else torch.float16).save("last.png")
    """
    script = Path(
        write_server(f"{DECODER.replace('Block', 'Decoder')}{textwrap.dedent(run)}{QUEUED}", "main.py")
    )
    script.write_text(script.read_text().replace('"up": True', '"queue_remaining": jobs.unfinished_tasks'))
    workflow = {
        "4": {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": "zebulon-v3.safetensors"}},
        "6": {"class_type": "CLIPTextEncode", "inputs": {"text": PROMPT, "clip": ["4", 1]}},
        "8": {"class_type": "VAEDecode", "inputs": {"vae": ["4", 2]}, "_meta": {"title": "Quixote decoder"}},
    }

    def act(url):
        fetch(f"{url}/api/manager/install", {})  # it would change the installation, so it is never resent
        fetch(f"{url}/api/prompt", {"prompt": workflow})

    found = show(script, User(act), args=["--fp16-vae"])
    _, where, _, what_to_do, _ = found.to_dict()["answer"]
    assert found.workaround.proven and "--fp32-vae" in what_to_do and runs_made() == 2, found
    assert (
        where.startswith("The node Quixote decoder (#8), with zebulon-v3.safetensors")
        and "main.py" not in where
    )
    assert [exchange.line for exchange in found.fault.run_after.work_requests] == ["POST /api/prompt"]
    shared = "".join(found.files[name].read_text(encoding="utf-8") for name in ("report.html", "run.jsonl"))
    assert not [word for word in ("Quixote", "zebulon", "lighthouse") if word in shared]


@pytest.mark.parametrize("fault", ["raise RuntimeError('HIP error: invalid argument')", "os.abort()"])
def test_an_error_that_it_catches_or_a_crash_gets_a_fix(show, plant, fault):
    plant(around_kernel("gelu.default", fault))
    found = show(write_server(GELU), yes=True)
    assert (found.outcome, found.culprit.op, found.workaround.proven) == ("kernel", "aten.gelu.default", True)
    assert "drawing" in found.ending.log
    assert not [name for name, file in found.files.items() if PROMPT in file.read_text(encoding="utf-8")]


def test_a_server_that_fails_as_it_starts_needs_no_request(investigate, plant, monkeypatch):
    monkeypatch.setattr(monitor, "REST_UNKNOWN_S", 1.0)
    plant(around_kernel("gelu.default", "os.abort()"))
    found = investigate(THREADED.replace("{model}", "import torch; torch.nn.functional.gelu(torch.ones(4))"))
    assert found.workaround.proven and "With it train.py started" in found.workaround.evidence, found


def test_a_change_is_not_tested_by_a_run_that_skips_the_work(show, plant):
    plant(around_kernel("gelu.default", "y.mul_(2)"))
    found = show(write_server(f"{GELU}\nif n > 1: draw = len"))
    assert (found.outcome, found.workaround, found.fault.failed) == ("kernel", None, ())
    assert len(found.fault.untested) == 1 and "it did no work for them" in found.to_dict()["answer"][3]


@pytest.mark.parametrize(("calls", "counts"), [(10, False), (80, True)])
def test_a_switch_is_not_tested_by_a_server_that_does_a_small_part_of_the_work(calls, counts):
    crashed = SimpleNamespace(end=SimpleNamespace(failure="crash"), journals=SimpleNamespace(work=100))
    end = SimpleNamespace(stopped_by="", status=None, failure="", finished=True)
    journals = SimpleNamespace(work=calls, covers=lambda earlier: False)
    trial = SimpleNamespace(end=end, journals=journals, serves=True, has_served=True)
    trials = WatchedTrials(None, None, crashed, None, allows_others=False)
    assert (not trials._why_untested(trial, monitor.WorkToRepeat(crashed))) is counts


@pytest.mark.parametrize(
    ("asks", "outcome", "state"), [(True, "healthy", "pass"), (False, "unknown", "incomplete")]
)
def test_a_sound_server_is_healthy_only_once_it_has_done_some_work(show, asks, outcome, state):
    front_end = FrontEnd()

    def act(url):
        assert not asks or fetch(url, {"prompt": PROMPT}) == 9.0
        front_end.press_stop()

    found = show(write_server(f"{GELU}\ntorch.ones(2).exp()"), User(act), front_end)
    assert (found.outcome, found.state, found.run.state) == (outcome, state, state), found


def test_a_sweep_of_switches_asks_for_one_request_and_repeats_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = """
        import torch
        def draw(request):
            assert not torch.backends.mkldnn.enabled, torch.ones(2).exp()
    """
    user = User()

    class Terminal:
        def write(self, text):
            if "make it do its work once" in text:
                user(text.partition(" at ")[2].partition(". ")[0])

        flush = isatty = lambda self: False

    monkeypatch.setattr("sys.stderr", Terminal())
    run = rocmlab.run(write_server(textwrap.dedent(model)), switches="vendor=on,off", device="cpu")
    assert [result.verdict for result in run.results] == ["error", "pass"] and len(user.replies) == 1
    assert PROMPT not in repr([(result.log, result.details) for result in run.results])
