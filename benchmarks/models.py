"""The models that the benchmarks of `investigate` train, with random weights. They need transformers."""

import torch
import transformers as t

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _tokens(config, batch=2, length=64):
    tokens = torch.randint(3, config.vocab_size, (batch, length))
    return {"input_ids": tokens, "labels": tokens}


def _padded(config):
    mask = torch.ones(2, 64, dtype=torch.long)
    mask[1, 40:] = 0
    return {**_tokens(config), "attention_mask": mask}


def _images(config, batch=2, size=224):
    return {"pixel_values": torch.randn(batch, 3, size, size), "labels": torch.randint(2, (batch,))}


def _speech(config):
    return {"input_features": torch.randn(2, 80, 3000), "labels": _tokens(config, length=24)["labels"]}


SMALL = {
    "llama": (
        t.LlamaForCausalLM,
        t.LlamaConfig(
            hidden_size=256,
            intermediate_size=688,
            num_hidden_layers=2,
            num_attention_heads=8,
            num_key_value_heads=2,
        ),
        _padded,
    ),
    "gpt2": (t.GPT2LMHeadModel, t.GPT2Config(n_embd=256, n_layer=2, n_head=4), _tokens),
    "t5": (
        t.T5ForConditionalGeneration,
        t.T5Config(d_model=256, d_ff=512, num_layers=2, num_heads=4, decoder_start_token_id=0),
        _padded,
    ),
    "whisper": (
        t.WhisperForConditionalGeneration,
        t.WhisperConfig(encoder_layers=2, decoder_layers=2),
        _speech,
    ),
    "vit": (
        t.ViTForImageClassification,
        t.ViTConfig(hidden_size=192, num_hidden_layers=2, num_attention_heads=3, intermediate_size=768),
        _images,
    ),
    "swin": (t.SwinForImageClassification, t.SwinConfig(depths=[2, 2, 2, 2]), _images),
    "convnext": (t.ConvNextForImageClassification, t.ConvNextConfig(depths=[1, 1, 2, 1]), _images),
    "efficientnet": (
        t.EfficientNetForImageClassification,
        t.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, image_size=224),
        _images,
    ),
    "resnet": (t.ResNetForImageClassification, t.ResNetConfig(depths=[1, 1, 1, 1]), _images),
}
LARGE = {
    "llama-1.1b": (
        t.LlamaForCausalLM,
        t.LlamaConfig(
            hidden_size=2048,
            intermediate_size=5632,
            num_hidden_layers=22,
            num_attention_heads=32,
            num_key_value_heads=4,
            use_cache=False,
        ),
        lambda config: _tokens(config, 4, 2048),
    ),
    "resnet-50": (t.ResNetForImageClassification, t.ResNetConfig(), lambda config: _images(config, 64)),
}


def training_step(name, precision, compiled=False):
    """A function that makes one step, and returns its loss. `precision` is a dtype, or autocast."""
    kind, config, inputs = {**SMALL, **LARGE}[name]
    autocast = precision == "autocast"
    dtype = torch.float32 if autocast else getattr(torch, precision)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = kind(config).to(dtype).train()
    batch = {n: x.to(DEVICE, dtype if x.is_floating_point() else x.dtype) for n, x in inputs(config).items()}
    optimizer = (torch.optim.AdamW if autocast else torch.optim.SGD)(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(DEVICE, enabled=autocast and DEVICE == "cuda")
    forward = torch.compile(model) if compiled else model

    def step():
        with torch.autocast(DEVICE, enabled=autocast):
            loss = forward(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    return step


if __name__ == "__main__":
    import sys

    words = [word for word in sys.argv[1:] if word != "--compiled"]
    step = training_step(*words[:2], compiled="--compiled" in sys.argv)
    for number in range(int(words[2]) if words[2:] else 2):
        print(f"step {number} loss {step():.4f}")
