"""From a program with a planted kernel to the culprit, and a `fixed.py` that gives the healthy output."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import rocmlab
from tests.ops.planting import around_kernel

FLASH = "_scaled_dot_product_flash_attention_for_cpu.default"
CHAT = """
    import sys, torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, sys.argv[1]))
    tokenizer = AutoTokenizer.from_pretrained(name)
    asked = tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt")
    print(tokenizer.decode(model.generate(**asked, max_new_tokens=3, do_sample=False)[0]))
"""


def is_proven(found, op):
    assert (found.outcome, found.culprit.op) == ("kernel", op), found
    assert found.workaround.proven, found
    return True


def talks_sense_once_fixed(found, python, dtype):
    assert found.culprit.site.own_line == "train.py:7"
    assert "Friday" not in found.ending.message
    return "Thursday, Friday, Saturday" in python("out/fixed.py", dtype)


@pytest.mark.timeout(600)
def test_a_pretrained_language_model_whose_attention_is_wrong(investigate, with_evidence, plant, python):
    plant(around_kernel(FLASH, "y.copy_(y.roll(1, 1))"))
    found = investigate(CHAT, args=["float32"])
    assert is_proven(found, "attention") and found.culprit.site.module == "transformer.h.0.attn"
    assert talks_sense_once_fixed(found, python, "float32")
    assert {*found.files} == {"run.jsonl", "report.html", "fixed.py", "repro.py", "issue.md"}
    assert subprocess.run([sys.executable, "out/repro.py"], capture_output=True).returncode == 1
    python("out/repro.py", planted=False)


@pytest.mark.timeout(600)
def test_a_pretrained_language_model_whose_products_are_wrong(investigate, plant, python):
    plant(around_kernel("addmm.default", "y[:, ::3] = 0", "x.dtype == torch.bfloat16"))
    found = investigate(CHAT, args=["bfloat16"])
    assert is_proven(found, "matmul") and found.culprit.site.module == "transformer.h.0.attn.c_attn"
    assert talks_sense_once_fixed(found, python, "bfloat16")


VAE = """
    import torch
    from diffusers import AutoencoderKL
    torch.manual_seed(0)
    vae = AutoencoderKL(block_out_channels=(32,), norm_num_groups=8).eval()
    with torch.inference_mode():
        image = vae.decode(torch.randn(1, 4, 16, 16)).sample
    print((image.clamp(-1, 1) * 127 + 128).to(torch.uint8).double().mean().round().item())
"""


def test_a_vae_whose_images_come_out_black(investigate, plant, python):
    plant(around_kernel("native_group_norm.default", "y[0, 5] = float('nan')"))
    found = investigate(VAE)
    assert is_proven(found, "groupnorm")
    assert found.culprit.site.module == "decoder.mid_block.resnets.0.norm1"
    assert found.culprit.how == "wrong" and "gives NaN" in repr(found)
    assert python("out/fixed.py") == python("train.py", planted=False) != "0.0\n"


SMALL = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Softplus())
    y = model(torch.randn(4, 8))
    y.sum().backward()
    print(f"{y.sum():.3f} {model[0].weight.grad.sum():.3f}")
"""
SEGFAULT = "import ctypes; ctypes.string_at(0)"


@pytest.mark.quick
def test_a_segfault_from_the_command_line(cli, plant, python, tmp_path):
    plant(around_kernel("gelu_backward.default", SEGFAULT))
    (tmp_path / "train.py").write_text(SMALL.replace("\n    ", "\n").lstrip(), encoding="utf-8")
    done = cli("investigate", "train.py", "--out", "out", "--json", "--shrink-seconds", 1, "--device", "cpu")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["outcome"], answer["workaround"]["proven"]) == (1, "kernel", True)
    culprit = [answer["culprit"][name] for name in ("op", "line", "module", "backward", "how")]
    assert culprit == ["aten.gelu_backward.default", "train.py:5", "1", True, "crash"]
    assert answer["coverage"]["judged"] > 5 and answer["coverage"]["unjudged"] == 1
    assert python("out/fixed.py") == python("train.py", planted=False)
    assert "rocmlab" not in (tmp_path / "out/fixed.py").read_text(encoding="utf-8")
    assert rocmlab.load(tmp_path / "out/run.jsonl").findings[0].verdict == "crash"


def test_a_second_fault_behind_the_first_is_mended_too(investigate, plant, python):
    plant(around_kernel("gelu.default", "y.mul_(1.5)") + around_kernel("softplus.default", SEGFAULT))
    found = investigate(SMALL)
    assert is_proven(found, "aten.softplus.default")
    assert [fault.culprit.op for fault in found.faults] == ["aten.softplus.default", "aten.gelu.default"]
    assert python("out/fixed.py") == python("train.py", planted=False)


def test_a_hang(investigate, plant):
    plant(around_kernel("gelu.default", "import time; time.sleep(600)"))
    found = investigate(SMALL, timeout=4)
    assert is_proven(found, "aten.gelu.default") and found.culprit.how == "timeout"


# A rank skips Python's shutdown. A gloo thread that still frees the last all-reduce then would abort it,
# also after destroy_process_group: https://github.com/pytorch/pytorch/issues/190489
RANKS = """
    import os, torch, torch.distributed as dist
    from torch import nn
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    torch.manual_seed(dist.get_rank())
    model(torch.randn(4, 8)).square().sum().backward()
    if dist.get_rank() == 0:
        print(f"{model.module[0].weight.grad.sum():.3f}", flush=True)
    dist.barrier()
    os._exit(0)
"""
TORCHRUN = ["--nproc-per-node", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
TORCHRUN += ["--local-addr", "127.0.0.1", "train.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")
@pytest.mark.timeout(600)
def test_one_faulty_rank_of_two(investigate, short_proof, plant, python, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    plant(around_kernel("gelu.default", "y[0] = float('nan')", "os.environ.get('RANK') == '1'"))
    found = investigate(RANKS, str(Path(sys.executable).with_name("torchrun")), args=TORCHRUN)
    assert is_proven(found, "aten.gelu.default")
    assert (found.culprit.rank, found.coverage["processes"]) == ("1", 2)
    assert (
        python("out/fixed.py", *TORCHRUN)
        == python("-m", "torch.distributed.run", *TORCHRUN, planted=False)
        != "nan\n"
    )
