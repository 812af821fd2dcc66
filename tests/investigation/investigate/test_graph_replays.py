"""Real GPU graphs, from a wrong replay to its fix."""

import pytest

from tests.ops.planting import around_kernel
from tests.target import gpu_only

pytestmark = [pytest.mark.on_device, gpu_only]
TRAINING = """
    import torch
    from torch import nn
    torch.cuda.set_device(DEVICE)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Linear(256, 8)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    x = torch.randn(32, 64, device=DEVICE)
    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(), step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        loss = step()
    for _ in range(5):
        x.copy_(torch.randn_like(x))
        graph.replay()
        print(f"{loss.item():.4f}")
"""
CALLABLES = """
    import torch
    torch.cuda.set_device(DEVICE)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).to(DEVICE, torch.bfloat16)
    x = torch.randn(4, 32, 64, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    layer = torch.cuda.make_graphed_callables(layer, (x,))
    for _ in range(3):
        layer(torch.randn_like(x, requires_grad=True)).square().sum().backward()
"""


@pytest.mark.parametrize("source", [TRAINING, CALLABLES], ids=["training step", "graphed callables"])
def test_sound_graphs_are_judged(investigate, source):
    found = investigate(source)
    replays = [result for result in found.call_summary.results if result.details.get("work") == "graph"]
    assert replays and all(replay.verdict == "pass" for replay in replays), found
    assert found.outcome == "healthy", found


def test_a_kernel_that_is_wrong_only_in_a_graph_gets_a_proven_fix(investigate, plant, python):
    plant(around_kernel("gelu.default", "y.mul_(1.05)", "torch.cuda.is_current_stream_capturing()"))
    found = investigate(TRAINING)
    assert (found.outcome, found.culprit.work, found.culprit.site.line) == (
        "kernel",
        "graph",
        "train.py:23",
    ), found
    assert found.workaround.proven and "train.py:19" in found.narrowed.lines, found
    assert python("out/fixed.py") == python("train.py", planted=False) != python("train.py")
