"""Find the stage and the step of torch.compile that make a call wrong, with torch's own compiler bisector."""

from __future__ import annotations

import io
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Callable

from rocmlab.model import narrowing as record

# By the backend of torch.compile that is the first to run them.
STAGES = {
    "eager": record.DYNAMO,
    "aot_eager": record.AOT_AUTOGRAD,
    "aot_eager_decomp_partition": record.PARTITIONER,
    "inductor": record.INDUCTOR,
}
CONTROLS = dict(zip(STAGES, ("", *STAGES)))  # the backend before each


@dataclass(frozen=True)
class StepUse:
    """One use of a pass, of a decomposition or of a lowering, as the bisector counts them."""

    name: str  # of the pass, or of the operator, such as aten.flip.default
    stack: str = ""  # of the program's line that a lowered operator comes from


@dataclass(frozen=True)
class CompilerBlame:
    """The first backend that is wrong, and the part of it without which it is right."""

    backend: str  # empty for one that is not among STAGES
    kind: str = ""  # of step
    name: str = ""
    value: Any = None  # that a setting needs
    # The operators that were lowered after the one that is blamed. The bisector turned these off with it.
    later: tuple[str, ...] = ()
    stack: str = ""
    # If no step is blamed: the passes that run in several places, which the bisector never turns off at once.
    repeated_passes: tuple[str, ...] = ()

    @property
    def stage(self) -> str:
        return (
            record.DECOMPOSITIONS
            if self.kind == record.DECOMPOSITION
            else STAGES.get(self.backend, record.BACKEND)
        )


def _application(subsystem: str, describe: Callable[[], str] | None) -> StepUse:
    if subsystem == "lowerings":
        node = import_module("torch._inductor.virtualized").V.graph.current_node
        return StepUse(str(node.target), node.meta.get("stack_trace") or "")
    if subsystem == "decomposition" and describe:  # as in <OpOverload(op='aten.silu', overload='default')>
        return StepUse(".".join(describe().split("'")[1::2]))
    return StepUse(describe() if describe else subsystem)


@contextmanager
def _private_bisector(folder: str, seen: list[StepUse]) -> Iterator[Any]:
    """Yield the bisector, with its state in `folder`. What it could turn off is added to `seen`."""
    bisector = import_module("torch._inductor.compiler_bisector").CompilerBisector
    usual, disable = vars(bisector)["disable_subsystem"], bisector.disable_subsystem

    def noting(backend: str, subsystem: str, debug_info: Callable[[], str] | None = None) -> bool:
        if subsystem == bisector.get_subsystem():
            seen.append(_application(subsystem, debug_info))
        return bool(disable(backend, subsystem, debug_info))

    # Without a folder, it would begin by deleting the state of a bisection of the user's own.
    bisector.in_process_cache, bisector.disable_subsystem = tempfile.mkdtemp(dir=folder), noting
    try:
        with redirect_stdout(io.StringIO()):
            yield bisector
    finally:
        if bisector.in_process_cache:  # it was interrupted
            bisector.delete_bisect_status()
        bisector.disable_subsystem, bisector.bisection_enabled = usual, False
        bisector.in_process_cache = None


def bisect(
    passes: Callable[[str], bool | None],
    last: str,
    folder: str,
    tell: Callable[[str], None],
    found_stage: Callable[[CompilerBlame], None],
) -> CompilerBlame | None:
    """Return what to blame for a call that the backend `last` is known to get wrong.

    `passes` compiles the call with a backend, and returns whether it is right, or None if it cannot tell.
    `tell` hears what is tried next, and `found_stage` the backend as soon as that is known.
    """
    seen: list[StepUse] = []
    when_wrong: list[StepUse] = []  # what was seen in the last compilation that was wrong
    verdicts: dict[tuple[Any, ...], bool] = {}  # the bisector goes through the same subsystems many times
    places: dict[str, set[str]] = defaultdict(set)  # the subsystems that run each pass

    def is_right() -> bool:
        backend, subsystem = bisector.get_backend(), bisector.get_subsystem()
        if not subsystem:  # a backend that raises has shown no wrong result
            tell(backend)
            if is_wrong := backend == last or (backend in STAGES and passes(backend) is False):
                found_stage(CompilerBlame(backend))
            return not is_wrong
        state = bisector.get_run_state(backend, subsystem)
        key = subsystem, state, state == "bisect" and bisector.get_bisect_range(backend, subsystem)
        if key not in verdicts:
            tell(subsystem)
            seen.clear()
            verdicts[key] = passes(backend) is True and state != "find_max_bounds"
            if not verdicts[key]:
                when_wrong[:] = seen
            for use in seen if subsystem.endswith("passes") else ():
                places[use.name].add(subsystem)
        return verdicts[key]

    with _private_bisector(folder, seen) as bisector:
        found = bisector.do_bisect(is_right)
    if not (found and found.subsystem):
        repeated = tuple(name for name, subsystems in places.items() if len(subsystems) > 1)
        return CompilerBlame(found.backend, repeated_passes=repeated) if found else None
    subsystem = bisector.get_subsystem_object(found.backend, found.subsystem)
    if hasattr(subsystem, "config_field"):
        return CompilerBlame(found.backend, record.SETTING, subsystem.config_field, subsystem.config_value)
    if found.subsystem == "cudagraphs":
        return CompilerBlame(found.backend, record.SETTING, record.GPU_GRAPHS, False)
    first, *later = when_wrong[found.bisect_number :]
    kind = {"lowerings": record.LOWERING, "decomposition": record.DECOMPOSITION}.get(
        found.subsystem, record.PASS
    )
    others = dict.fromkeys(use.name for use in later if use.name != first.name)
    return CompilerBlame(found.backend, kind, first.name, later=tuple(others), stack=first.stack)
