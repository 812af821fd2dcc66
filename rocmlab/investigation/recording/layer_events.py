"""Reading the layer trace that a run's processes have written, as `worker/layers/trace_writer.py` has it."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from rocmlab.model.call import Site
from rocmlab.model.layer_trace import GIVEN, LayerTrace, TracedTensor, TraceStep, unpack
from rocmlab.worker.layers.trace_writer import SUFFIX


def _read_process(path: Path) -> tuple[str, LayerTrace]:
    """Return a process's rank and its trace. A line that a crash has cut short is left out."""
    steps: list[TraceStep] = []
    tensors, results = [], set()
    noted: dict[str, str] = {}
    for line in path.read_bytes().split(b"\n")[:-1]:
        kind, *fields = json.loads(line)
        if kind == "tensor":
            step, turn, dtype, size, sources, mark, *rest = fields
            fingerprint, checksum = (unpack(mark), None) if isinstance(mark, str) else ((), mark)
            tensors.append(
                TracedTensor(steps[step], turn, dtype, size, tuple(sources), fingerprint, checksum, *rest)
            )
        elif kind == "step":
            name, role, site, *rest = fields
            site = Site(*site)
            steps.append(TraceStep(name, role, site._replace(layers=tuple(site.layers)), *rest))
        elif kind == "result":
            results.add(fields[0])
        else:
            noted.setdefault(kind, "".join(fields))
    return noted.get("process", ""), LayerTrace(
        tensors,
        frozenset(results),
        has_own_draws="own draws" in noted,
        is_thinned="thinned" in noted,
        error=noted.get("error", ""),
    )


def _runs_layers(trace: LayerTrace) -> bool:
    """Return whether a process runs a model. One that loads data has no layer with weights."""
    return any(tensor.step.role == GIVEN and tensor.step.site.model for tensor in trace.tensors)


def read_layer_trace(folder: Path, wrote_files: bool) -> LayerTrace:
    """Return the trace of the process that has computed the most, of the first rank. It is empty if none has.

    If the program has shown no tensor, or `wrote_files`, each tensor that no call has read may be a result.
    """
    processes = [_read_process(path) for path in sorted(folder.glob(f"*{SUFFIX}"))]
    if not processes:
        return LayerTrace()
    _, trace = max(processes, key=lambda p: (_runs_layers(p[1]), p[0] == "0", len(p[1].tensors)))
    others = sum(_runs_layers(other) for _, other in processes if other is not trace)
    results = trace.results
    if wrote_files or not results:
        read = {source for tensor in trace.tensors for source in tensor.sources}
        results |= frozenset(range(len(trace.tensors))) - read
    return replace(trace, results=results, other_processes=others)
