"""The fix for a GPU graph whose replay is faulty: the same calls, made one by one."""

from __future__ import annotations

from collections.abc import Generator

from rocmlab.investigation.investigate.work_search import ChangeToTry, WorkFindings, WorkSearch
from rocmlab.investigation.program.change import Change
from rocmlab.model.work_kinds import COMPILED, EXTENSION, TRITON

_LINES = '''\
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

class CallKeeper(TorchDispatchMode):
    """Keeps each call on the GPU that a graph captures, with its tensors."""
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        call = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}, output))
        is_view = function.is_view or torch.Tag.inplace_view in function.tags
        if not is_view and any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(call)):
            self.calls.append((function, *call))
        return output

def begin_capture(graph, *args, begin=torch.cuda.CUDAGraph.capture_begin, **kwargs):
    begin(graph, *args, **kwargs)
    graph.captured = CallKeeper()
    graph.captured.calls = []
    graph.captured.__enter__()

def end_capture(graph, end=torch.cuda.CUDAGraph.capture_end):
    graph.captured.__exit__(None, None, None)
    end(graph)

def make_captured_calls(graph):
    with torch.inference_mode(), torch.autocast("cuda", enabled=False):
        for function, args, kwargs, output in graph.captured.calls:
            for kept, new in zip(tree_leaves(output), tree_leaves(function(*args, **kwargs))):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

torch.cuda.CUDAGraph.capture_begin = begin_capture
torch.cuda.CUDAGraph.capture_end = end_capture
torch.cuda.CUDAGraph.replay = make_captured_calls
'''
WITHOUT_GRAPHS = Change(
    "Make each graph's calls one by one, in the place of its replay",
    code=_LINES,
    price="The speed that the graphs gave, and memory for all of their intermediate results.",
)


class GraphSearch(WorkSearch):
    """Names the lines of a wrong replay, and offers to do without replays."""

    def changes(self) -> Generator[ChangeToTry]:
        lines = (self.culprit.facts.get(name) for name in ("captured_at", "result_line"))
        self.found = WorkFindings(tuple(dict.fromkeys(filter(None, lines))))
        if not self.run.summary.work_kinds & {COMPILED, TRITON, EXTENSION}:  # the lines would miss those
            yield ChangeToTry(WITHOUT_GRAPHS, "With this, no graph is replayed any more.")
