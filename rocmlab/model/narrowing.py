"""What narrowing has learnt of a wrong compiled region. The program writes it, and the lab reads it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

# The stages of torch.compile, in their order.
DYNAMO, AOT_AUTOGRAD, DECOMPOSITIONS, INDUCTOR = "dynamo", "aot_autograd", "decompositions", "inductor"
PARTITIONER = "partitioner"  # AOTAutograd's choice of what the backward pass keeps, and what it computes anew
BACKEND = "backend"  # one that the program has named in inductor's place
GUARDS, CACHE = "guards", "cache"  # it is right when compiled anew, so older code was used
# The kinds of step within a stage.
PASS, DECOMPOSITION, LOWERING, SETTING = "pass", "decomposition", "lowering", "setting"
GPU_GRAPHS = "triton.cudagraphs"  # the setting of inductor that a mode such as reduce-overhead turns on
SHOWS_FAULT = "WRONG: the compiled result is not the eager one"  # what a script prints then
TENSORS_BESIDE = "tensors.safetensors"  # a script's name for the real inputs


@dataclass(frozen=True)
class NarrowingOrder:
    """What the lab asks of a run: to narrow down the first wrong call of a region, and then to end."""

    folder: str  # for what is learnt, and for the bisector's state
    label: str  # of the region
    backward: bool
    seconds: float  # from that call on

    @property
    def file(self) -> Path:
        """Where the `Narrowing` is written."""
        return Path(self.folder, "narrowing.json")


@dataclass(frozen=True)
class SourceLine:
    """A line of the program, or of one of its libraries."""

    place: str  # file:number, as a call's site has it
    function: str  # the qualified name of the one that holds it
    text: str


@dataclass(frozen=True)
class CompilerFix:
    """A change to the compiler that leaves the region compiled."""

    words: str
    price: str
    code: str


@dataclass(frozen=True)
class CompiledScript:
    """A script that has shown the fault inside the program. It is yet to be run in a process of its own."""

    text: str
    tensors: str = ""  # the file that it needs beside it
    is_private: bool = False  # it has the user's source, or much of their model
    difference: float = 0.0  # between compiled and eager, as it measures that


@dataclass(frozen=True)
class Narrowing:
    """What is known so far. A field is empty until its step has come."""

    doing: str = ""
    is_finished: bool = False
    repeats: int = 0  # of the wrong call, on copies of its inputs
    failures: int = 0  # among those
    stage: str = ""
    step_kind: str = ""
    step: str = ""  # the name of the pass or the setting, or the operator
    lines: tuple[SourceLine, ...] = ()
    operations: int = 0  # in Dynamo's graph
    needed: tuple[str, ...] = ()  # those of them that show the fault by themselves
    needs_dynamic_shapes: bool = False
    needs_earlier_calls: bool = False  # it is right if it is the compiled function's first
    inner_functions: tuple[str, ...] = ()  # that hold the lines, and at which the graph may break
    fix: CompilerFix | None = None  # the wrong code has been compiled rightly with it
    script: CompiledScript | None = None
    no_script: str = ""  # why there is none
    compilations: int = 0
    ran_out_of_time: bool = False
    errors: tuple[str, ...] = ()  # that ended a step

    @classmethod
    def from_json(cls, text: str) -> Narrowing:
        data = json.loads(text)
        records: dict[str, Any] = {
            "lines": tuple(SourceLine(**line) for line in data["lines"]),
            "script": data["script"] and CompiledScript(**data["script"]),
            "fix": data["fix"] and CompilerFix(**data["fix"]),
        }
        plain = {name: tuple(value) if isinstance(value, list) else value for name, value in data.items()}
        fields: dict[str, Any] = {**plain, **records}
        return cls(**fields)

    def to_json(self) -> str:
        return json.dumps(asdict(self))
