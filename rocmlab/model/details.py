"""The keys of `Result.details`, with their types.

A run file may hold anything. Its reader passes each result's details through `checked_details`, so all other
code may rely on these types, and need only allow for a key that is absent. Declare a new key here.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Optional, TypedDict, Union, get_args, get_origin

_LARGEST = 2**63 - 1  # pandas and plotly take no larger whole number

# A number with its least and its greatest value.
Count = Annotated[int, 0, _LARGEST]
PositiveCount = Annotated[int, 1, _LARGEST]
ExitStatus = Annotated[int, -_LARGEST - 1, _LARGEST]
Seconds = Annotated[float, 0, 1e9]
Microseconds = Annotated[float, 0, 1e15]
PositiveMicroseconds = Annotated[float, 1e-6, 1e15]


class ResultDetails(TypedDict, total=False):
    """What one operator or command adds to a result. Every key may be absent."""

    # Of any case:
    not_run: bool  # it is `unsupported` because it lacked the memory or the device
    in_search: bool  # it timed out in MIOpen's kernel search, which may only be slow
    explained: dict[str, str]  # for a failed check, the vendor's method that accounts for it
    allowances: list[str]  # the habits of this hardware that the budget allowed for
    cpu_wait_us: Microseconds  # how long its threads waited for a core while it was timed
    cpu_pace_us: list[PositiveMicroseconds]  # the time of a fixed loop, before and after it was timed

    # Of a case of one operator:
    output_layout: str  # batch norm and convolution
    path: str  # torch's own name for the path that a convolution took
    eigenvector_strides: list[int]
    dtypes: list[str]  # of an ATen call's outputs
    declined: dict[str, str]  # why each fast backend of attention declined the call
    scores_bytes: Count  # the memory that attention's math backend needs for the scores

    # Of a row of upstream's test matrix, which compares two sides:
    reference_backend: str
    vacuous: bool  # both sides ran the same kernel
    guilty: str  # the side that is wrong: tested, reference, both or neither
    differing: list[str]  # the outputs that are further apart than upstream allows

    # Of a whole program. `Ending` has the first eight as fields, and says what they mean.
    status: Optional[ExitStatus]
    seconds: Optional[Seconds]
    peak_bytes: Optional[Count]
    gpu_peak_bytes: Optional[Count]
    runs: PositiveCount
    failures: Count
    stdout: str
    digest: str
    diagnosis: list[str]  # the ids of the known failures in its standard error
    idle: dict[str, str]  # the switches that changed nothing, and why
    refused: str  # the switch that the build refused
    held: bool  # it tried to undo a switch
    example: bool  # it is one of the examples that come with rocmlab
    captured: bool  # the result tells how it ended under the recorder
    bad_start: bool  # it lacked its arguments or its input, which no change mends
    files_differ: bool  # it found files that an earlier run had left
    untested: bool  # the run shows neither that a change works nor that it fails
    unfinished: bool  # the run got past its fault, and was then cut short or met another

    # Of a program whose compiled functions are compared with eager:
    functions: dict[str, dict[str, Microseconds]]  # the fields of `FunctionTimes` for each, by its name
    compile_cache: bool  # some of the compiled code came from torch's cache
    graph_breaks: Count

    # Of a call that a program made, or that a log lists:
    count: Count  # how often it was made
    passes: dict[str, Count]  # how often a log lists each pass
    first_s: Seconds  # the program's time in the first forward and backward call
    later_s: Seconds  # and in all the others
    line: str  # the calling line
    lines: list[str]  # the commonest calling lines
    module: str  # the calling torch.nn.Module
    backward: bool
    op: str  # a named operator, or an ATen name
    function: str  # the ATen function, or the name of other work
    work: str  # the kind of that work, such as `triton`
    floating: bool  # it works on floating-point numbers
    judged: Count  # how many of the calls were judged
    untimed: Count  # how many of the calls were not timed
    whole: bool  # every element was judged
    live: bool  # it was judged inside the program
    autocast: bool  # it ran in 16 bits under autocast
    input: dict[str, Optional[float]]  # the `mean` and `deviation` of its input
    in_flight: bool  # the program failed in it
    only_in_script: bool  # it failed inside the program, and passes by itself


def _has_type(value: Any, kind: Any) -> bool:
    """Return whether a value from JSON is of a type that `ResultDetails` uses."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        number, least, greatest = arguments
        return _has_type(value, number) and bool(least <= value <= greatest)
    if origin is Union:
        return any(_has_type(value, option) for option in arguments)
    if origin is list:
        return type(value) is list and all(_has_type(item, arguments[0]) for item in value)
    if origin is dict:
        return type(value) is dict and all(_has_type(item, arguments[1]) for item in value.values())
    if kind is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is kind  # to isinstance, True is a number


def checked_details(details: Mapping[str, Any]) -> dict[str, Any]:
    """Return `details` without the keys whose values are not of their declared type.

    Keys that are not declared stay: they may be a later release's, or those of the user's own operator.
    """
    kinds = ResultDetails.__annotations__
    return {key: value for key, value in details.items() if key not in kinds or _has_type(value, kinds[key])}
