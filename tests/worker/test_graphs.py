"""A graph's replay against its calls outside the graph. Without a GPU, a stand-in replays by a function."""

import pytest

from tests.target import ON_GPU

pytestmark = pytest.mark.on_device
REAL = """
def captured(step, replayed=None):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.ones(8, 8, device=DEVICE) @ torch.ones(8, 8, device=DEVICE)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = step()
        with torch.utils._python_dispatch._disable_current_modes():
            replayed and replayed(output)
    return graph, output
"""
STAND_IN = """
from unittest import mock
class Graph:
    capturing = False
    def capture_begin(self):
        Graph.capturing = True
    def capture_end(self):
        Graph.capturing = False
    def replay(self):
        with torch.utils._python_dispatch._disable_current_modes(), torch.no_grad():
            self.output.copy_(self.step())
            self.replayed and self.replayed(self.output)
mock.patch("torch.cuda.CUDAGraph", Graph).start()
mock.patch("torch._C._cuda_isCurrentStreamCapturing", lambda: Graph.capturing, create=True).start()
def captured(step, replayed=None):
    graph = Graph()
    graph.capture_begin()
    graph.step, graph.replayed, graph.output = step, replayed, step()
    graph.capture_end()
    return graph, graph.output
"""
WORK = """
model, x, total = mlp().requires_grad_(False), randn(4, 8), zeros(4, 2)
def step():
    y = empty(4, 4)
    y[:, :2] = F.dropout(model(x), 0.5)
    total.add_(y[:, :2])
    return y[:, :2] * 2 + total
graph, y = captured(step, REPLAYED)
total.zero_()
torch.manual_seed(1)
for _ in range(4):
    x.copy_(x.flip(0) + 1)
    graph.replay()
print(y.sum().item(), total.sum().item(), rand(1).item())
"""


@pytest.fixture
def replayed(watched):
    def run(work):
        before, after = (REAL, "") if ON_GPU else (STAND_IN, "mock.patch.stopall()")
        found = watched(work, before=before, after=after)
        (replay,) = (result for result in found.call_summary.results if result.details.get("work") == "graph")
        return found, replay

    return run


def test_a_sound_replay_passes_and_computes_what_it_does_unwatched(replayed, watched):
    work = WORK.replace("REPLAYED", "None")
    found, replay = replayed(work)
    assert (found.outcome, replay.verdict, replay.details["judged"]) == ("healthy", "pass", 3), found
    printed = watched.printed
    watched(
        "ones(1)",
        before=f"{REAL if ON_GPU else STAND_IN}{work}",
        after="" if ON_GPU else "mock.patch.stopall()",
    )
    assert watched.printed == printed


def test_a_wrong_replay_is_named_with_the_line_of_its_result(replayed):
    found, replay = replayed(WORK.replace("REPLAYED", "lambda y: y[0, 0].mul_(1.01)"))
    assert (found.outcome, found.culprit.work, replay.verdict) == ("kernel", "graph", "wrong"), found
    assert (found.culprit.site.line, found.culprit.facts["result_line"]) == ("work.py:12", "work.py:6")


def test_a_replay_that_only_rounds_otherwise_passes(replayed):
    found, replay = replayed(WORK.replace("REPLAYED", "lambda y: y.copy_(y.nextafter(y + 1))"))
    assert (found.outcome, replay.verdict) == ("healthy", "pass"), found


def test_a_graph_whose_input_was_freed_is_not_judged_and_says_where(replayed):
    work = """
        x = randn(4, 8)
        graph, y = captured(lambda: x.sin())
        x = randn(4, 8)
        graph.replay()
    """
    found, replay = replayed(work)
    assert found.state == "incomplete" and "freed since the capture, at work.py:2" in replay.message, found
