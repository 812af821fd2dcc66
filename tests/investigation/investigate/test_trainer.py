"""A real `transformers` Trainer, which resumes from its checkpoints and deletes the older ones."""

import pytest

from tests.ops.planting import around_kernel
from tests.programs import snapshot
from tests.target import ON_GPU

TRAIN = f"""
import sys, torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

folder, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(LlamaConfig(**sizes, initializer_range=0.3))
data = [{{"input_ids": row, "labels": row}} for row in torch.randint(64, (32, 8))]
settings = TrainingArguments(
    folder, max_steps=steps, save_steps=2, save_total_limit=2, optim="sgd", learning_rate=0.5,
    lr_scheduler_type="constant", report_to="none", use_cpu={not ON_GPU},
)
trainer = Trainer(model, settings, train_dataset=data)
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
trainer.save_model()
"""
# One Python makes both the first checkpoints and the healthy end, since importing transformers takes seconds.
PREPARE = """
import runpy, shutil, sys
def train(*arguments):
    sys.argv[1:] = arguments
    runpy.run_path("train.py")
train("model", "4")
for copy in ("healthy", "faulty"):
    shutil.copytree("model", copy)
train("healthy", "8")
"""
LARGEST_DIFFERENCE = """
import sys
from safetensors.torch import load_file
healthy, *others = (load_file(f"{folder}/model.safetensors") for folder in sys.argv[1:])
print(*(max((healthy[name] - other[name]).abs().max().item() for name in healthy) for other in others))
"""


@pytest.mark.on_device
@pytest.mark.needs("accelerate")
@pytest.mark.timeout(900)
def test_it_gets_a_proven_fix_and_keeps_its_checkpoints(investigate, plant, python, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN, encoding="utf-8")
    python("-c", PREPARE)
    before = snapshot(tmp_path / "model")
    assert {"checkpoint-2", "checkpoint-4"} <= before.keys()

    plant(around_kernel("silu_backward.default", "y.mul_(1.5)"))
    found = investigate(TRAIN, args=["model", 8])
    assert (found.outcome, found.culprit.op) == ("kernel", "aten.silu_backward.default"), found
    assert found.workaround.proven, found
    assert snapshot(tmp_path / "model") == before
    assert (found.files["last-run"] / "model/checkpoint-8/model.safetensors").exists()

    python("train.py", "faulty", "8")
    python("out/fixed.py", "model", "8")
    assert sorted(path.name for path in (tmp_path / "model").glob("checkpoint-*")) == [
        "checkpoint-6",
        "checkpoint-8",
    ]
    mended, faulty = map(float, python("-c", LARGEST_DIFFERENCE, "healthy", "model", "faulty").split())
    assert mended < 1e-5 and faulty > 1e-3
