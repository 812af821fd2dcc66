"""What the program and the interpreter's process say to each other. Both ends are rocmlab's own."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

PAGE = 1 << 14  # bytes of a tensor's memory that the interpreter asks for at a time
# How a run rounds. EXACT is float64 throughout. REAL rounds as the source says. HEALTHY does too, with random
# errors like a GPU's, but nothing overflows in it, and a long sum in 16 bits goes on in float32.
EXACT, REAL, HEALTHY = "exact", "real", "healthy"
Grid = tuple[int, int, int]


class KernelLine(NamedTuple):
    """A line of a kernel, or of a function that it calls."""

    path: str
    number: int
    text: str


# Values in a kernel's arguments and global variables. Numbers, texts, None and tuples stand for themselves.


@dataclass(frozen=True)
class FunctionNumber:
    """A jitted function, by its place in `LaunchRequest.functions`."""

    number: int


@dataclass(frozen=True)
class TritonName:
    """A module of Triton's or of Python's own, or something in one."""

    module: str
    name: str = ""


@dataclass(frozen=True)
class TritonType:
    """One of Triton's dtypes, by a name such as fp16 or *i32."""

    name: str


@dataclass(frozen=True)
class UsedAttributes:
    """Another module or a class, of which only the attributes that the source names are sent."""

    values: dict[str, Any]


@dataclass(frozen=True)
class NamedItems:
    """A named tuple."""

    values: dict[str, Any]


@dataclass(frozen=True)
class TypedNumber:
    """An argument that is a number at run time, and no constant."""

    value: float
    dtype: str


@dataclass(frozen=True)
class TensorPointer:
    """A tensor argument: where it begins in one of the launch's storages."""

    storage: int
    offset: int  # bytes
    dtype: str


@dataclass(frozen=True)
class DescriptorArgument:
    """A tensor descriptor that was made on the host."""

    base: TensorPointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block_shape: tuple[int, ...]
    padding: str


@dataclass
class FunctionSource:
    """A jitted function's text, and the values of the global names in it."""

    text: str  # from its `def`
    path: str
    line: int  # of its `def`
    is_constexpr: bool  # it is plain Python, which runs as the kernel is compiled
    names: dict[str, Any] = field(default_factory=dict)


class StorageLayout(NamedTuple):
    """The memory behind one or more tensor arguments."""

    size: int  # bytes
    dtype: str  # of the first of them


@dataclass(frozen=True)
class LaunchRequest:
    """All that the interpreter needs of a launch, but for the tensors' memory."""

    number: int
    functions: Sequence[FunctionSource]  # the kernel is the first
    arguments: dict[str, Any]
    storages: Sequence[StorageLayout]
    grid: Grid
    target: tuple[str, Any, int] | None  # the GPU's backend, architecture and warp size


@dataclass(frozen=True)
class RunRequest:
    """Asks to run some programs of a launch, from its memory as it was before the launch.

    Effort is counted in elements handled, so that a busy machine judges what an idle one does.
    """

    launch: int
    programs: Sequence[int]  # their places in the grid, with the first axis fastest
    most_effort: float  # the run is given up beyond this
    rounding: str = EXACT
    seed: int = 0  # of a healthy run's errors
    only_line: KernelLine | None = None  # a real run is healthy in all other lines
    enough_effort: Sequence[float] = ()  # the nth program starts only below the nth; the last is for the rest
    outside_value: int = 0  # what a read outside every argument gives
    ones_at: KernelLine | None = None  # a load with no `other`, whose masked lanes get one and not zero
    finds_races: bool = False
    until_written: tuple[int, int] | None = None  # it ends with the program that writes this storage's byte


class WrittenElements(NamedTuple):
    """The elements of one storage that a run has written. Each field of bytes is an array."""

    storage: int
    dtype: str
    places: bytes  # int64, ascending, in elements
    values: bytes  # float64 or int64. An exact run's are not rounded to the dtype
    lines: bytes  # int64: the store's place in `RunReply.lines`
    programs: bytes  # int64: the last that wrote each
    atomic: bytes  # bool
    contested: bytes  # bool: several programs or lanes have stored different values there


class StrayAccess(NamedTuple):
    """A read or a write outside the memory of the argument that its pointer came from."""

    storage: int
    offset: int  # bytes from the storage's start
    is_write: bool
    line: KernelLine


@dataclass
class RunReply:
    """What a run did."""

    programs: list[int] = field(default_factory=list)  # that it finished
    effort: float = 0
    has_reached_target: bool = False  # of `until_written`
    written: list[WrittenElements] = field(default_factory=list)
    read: set[int] = field(default_factory=set)  # storages
    lines: list[KernelLine] = field(default_factory=list)
    strays: list[StrayAccess] = field(default_factory=list)  # the first write and the first read
    overflows: list[KernelLine] = field(default_factory=list)  # of a real run, in order
    long_sums: list[KernelLine] = field(default_factory=list)  # where a real run sums on and on in 16 bits
    false_hints: list[KernelLine] = field(default_factory=list)  # such as a `tl.multiple_of` that is untrue
    undefined_loads: list[KernelLine] = field(default_factory=list)  # with masked lanes and no `other`
    missing_barrier: KernelLine | None = None  # it meets what other threads of its program may have stored
    reads_whole_numbers: bool = False  # so its addresses may depend on its data
    reads_huge_numbers: bool = False  # in a real run
    doubt: str = ""  # why a right kernel might write something else


@dataclass(frozen=True)
class PageRequest:
    """The interpreter asks for memory. The reply is the bytes of these pages."""

    storage: int
    spans: Sequence[tuple[int, int]]  # each from one page up to another


@dataclass(frozen=True)
class RunRefusal:
    """The reply when the interpreter cannot run a kernel."""

    reason: str


class _MessageWriter(pickle.Pickler):
    """Sends this module's classes by their bare names. The program cannot import rocmlab, as pickle would."""

    def persistent_id(self, value: Any) -> str | None:
        return value.__name__ if isinstance(value, type) and value.__module__ == __name__ else None


class _MessageReader(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return globals()[name]


def send(pipe: IO[bytes], message: object) -> None:
    """Write one message."""
    _MessageWriter(pipe, pickle.HIGHEST_PROTOCOL).dump(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Read one message. It raises EOFError if the other process has ended."""
    return _MessageReader(pipe).load()
