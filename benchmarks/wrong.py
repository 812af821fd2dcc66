"""False alarms of `--wrong`: healthy models in bfloat16, each compared with float32 and with its repeat.

python -m benchmarks.wrong [--random] [MODEL ...]

The models are pretrained ones from Hugging Face. With --random they have random weights, and need no network.
"""

import sys
import tempfile
import time
from pathlib import Path

import rocmlab
from rocmlab.views.layers import comparison_remarks

START = """
import sys, torch, transformers as hf
device = "cuda" if torch.cuda.is_available() else "cpu"
dtype, is_random = torch.bfloat16, "--random" in sys.argv

def load(kind, name, config):
    model = kind.from_config(config, dtype=dtype) if is_random else kind.from_pretrained(name, dtype=dtype)
    return model.to(device).eval()

def tokens(name, text):
    ids = list(range(5, 25)) if is_random else hf.AutoTokenizer.from_pretrained(name)(text).input_ids
    return torch.tensor([ids], device=device)

def picture():
    blobs = torch.nn.functional.interpolate(torch.randn(1, 3, 7, 7), size=224, mode="bicubic")
    return (blobs + 0.2 * torch.randn(1, 3, 224, 224)).to(device, dtype)
"""
GENERATE = """
model = load(hf.{kind}, {name!r}, hf.{config})
print(model.generate(tokens({name!r}, {text!r}), max_new_tokens=10, do_sample={samples}).tolist())
"""
CLASSIFY = """
model = load(hf.AutoModelForImageClassification, {name!r}, hf.{config})
with torch.no_grad():
    print(model(picture()).logits.softmax(-1).topk(5))
"""
EMBED = """
name = "sentence-transformers/all-MiniLM-L6-v2"
model = load(hf.AutoModel, name, hf.BertConfig(num_hidden_layers=4))
with torch.no_grad():
    a, b = (model(tokens(name, text)).last_hidden_state.mean(1) for text in ("A cat.", "Rates rose."))
print(torch.cosine_similarity(a, b).item(), a.mean().item())
"""
TRAIN = """
name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model = load(hf.AutoModelForSequenceClassification, name, hf.DistilBertConfig()).float().train()
ids = tokens(name, "A slow film, but a rewarding one.")
optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
for step in range(3):
    with torch.autocast(device, dtype):
        loss = model(ids, labels=torch.tensor([step % 2], device=device)).loss
    optimizer.zero_grad(); loss.backward(); optimizer.step(); print(loss.item())
"""
_CAUSAL, _STORY = "AutoModelForCausalLM", "The lighthouse keeper opened the door, and"
_GPT2 = {"kind": _CAUSAL, "name": "distilbert/distilgpt2", "config": "GPT2Config(n_layer=6)", "text": _STORY}
_LLAMA = {
    "kind": _CAUSAL,
    "name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "config": "LlamaConfig(hidden_size=1024, intermediate_size=2048, num_hidden_layers=8)",
    "text": _STORY,
}
_T5 = {
    "kind": "AutoModelForSeq2SeqLM",
    "name": "google-t5/t5-small",
    "config": "T5Config(decoder_start_token_id=0)",
    "text": "translate English to German: The house is wonderful.",
}
PROGRAMS = {
    "distilgpt2": GENERATE.format(**_GPT2, samples=False),
    "distilgpt2-sampling": GENERATE.format(**_GPT2, samples=True),
    "smollm2-sampling": GENERATE.format(**_LLAMA, samples=True),
    "t5-sampling": GENERATE.format(**_T5, samples=True),
    "resnet50": CLASSIFY.format(name="microsoft/resnet-50", config="ResNetConfig(num_labels=1000)"),
    "vit": CLASSIFY.format(name="google/vit-base-patch16-224", config="ViTConfig(num_labels=1000)"),
    "minilm": EMBED,
    "distilbert-training": TRAIN,
}


def main(*words):
    flags = [word for word in words if word.startswith("--")]
    names, alarms = [word for word in words if word not in flags] or list(PROGRAMS), 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            script, start = Path(folder, "model.py"), time.perf_counter()
            script.write_text(START + PROGRAMS[name])
            found = rocmlab.investigate(script, args=flags, wrong=True, out=Path(folder, "answer"))
            size = found.files["layers.json.gz"].stat().st_size
        alarms += found.outcome != "healthy"
        print(
            f"{name}: {found.outcome}, in {time.perf_counter() - start:.0f} s; a trace of {size / 1e3:.0f} kB"
        )
        print(
            *(f"    {line}" for line in (*comparison_remarks(found.compared), *found.gaps, *found.notes)),
            sep="\n",
        )
    print(f"{alarms} alarms on {len(names)} healthy programs")


if __name__ == "__main__":
    main(*sys.argv[1:])
