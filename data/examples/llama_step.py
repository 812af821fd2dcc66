"""Training steps of a small Llama with random weights. It needs transformers, and downloads nothing.

The variable DTYPE sets its dtype, so that a sweep can toggle that.
"""

import argparse
import os
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=2048)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    vocab_size=4096,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=4,
    num_attention_heads=16,
    attn_implementation="sdpa",
)
model = LlamaForCausalLM(config).to(device, getattr(torch, os.environ.get("DTYPE", "float32")))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tokens = torch.randint(config.vocab_size, (4, args.length)).to(device)
for step in range(args.steps):
    start = time.perf_counter()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.4f} in {1000 * (time.perf_counter() - start):.1f} ms")
