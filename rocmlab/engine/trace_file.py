"""A layer trace as a file to send: small, and with nothing private. The docs describe its format."""

from __future__ import annotations

import gzip
import json
import os
import re
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from rocmlab.engine.encoding import file_decoder
from rocmlab.engine.outputs import expand_home
from rocmlab.model.call import Site
from rocmlab.model.errors import LabError
from rocmlab.model.layer_trace import (
    GIVEN,
    ROLES,
    TRACE_FILE,
    UPDATED,
    LayerTrace,
    TracedTensor,
    TraceStep,
    pack,
    unpack,
)
from rocmlab.privacy.redact import Redactor

FORMAT, VERSION = "rocmlab layer trace", 1
MOST_TENSORS = 12_000  # that calls have computed. Of a longer run, each step's first turns are kept
FEWEST_NUMBERS = 128  # a smaller tensor could be read from its fingerprint
MOST_BYTES = 64 << 20  # of a file's text
_USUAL_BYTES = 4 << 20
_GZIP = b"\x1f\x8b"


def _last_turn(trace: LayerTrace) -> int:
    """Return how many turns of each step there is room for."""
    by_turn = Counter(t.turn for t in trace.tensors if t.step.role not in (GIVEN, UPDATED))
    total = last = 0
    for last in sorted(by_turn):
        total += by_turn[last]
        if total > MOST_TENSORS:
            return max(1, last - 1)
    return last


def _shared_site(site: Site, redact: Redactor) -> Site:
    """Return a site without the user's paths: of their own file it keeps only the line's number."""
    number = re.split("[: ]", site.line)[-1]
    is_own = site.line == site.own_line or Path(site.line).is_absolute()
    line = f"line {number}" if is_own and site.line else redact(site.line)
    return Site(line, line if is_own else "", redact(site.module), redact(site.kind), redact(site.model))


def _without_small_fingerprint(tensor: TracedTensor) -> TracedTensor:
    """Return a small tensor with no fingerprint. An input keeps a checksum, to tell if it is the same."""
    if tensor.size >= FEWEST_NUMBERS or not tensor.fingerprint:
        return tensor
    if tensor.step.role not in (GIVEN, UPDATED):
        return tensor._replace(fingerprint=())
    scale = max(map(abs, tensor.fingerprint)) or 1
    rounded = f"{scale:.2g}", [round(20 * value / scale) for value in tensor.fingerprint]
    return tensor._replace(fingerprint=(), checksum=zlib.crc32(repr(rounded).encode()) & 0xFFFF)


def shared_tensors(trace: LayerTrace) -> LayerTrace:
    """Return a trace with only the tensors and fingerprints that its file has. Its sites stay as they are."""
    last_turn, tensors = _last_turn(trace), trace.tensors
    kept = {at for at, t in enumerate(tensors) if t.turn <= last_turn and t.step.role not in (GIVEN, UPDATED)}
    read = {source for at in kept for source in tensors[at].sources}
    places = {at: place for place, at in enumerate(sorted(kept | read))}
    shared = []
    for at in places:
        tensor = tensors[at]
        if at in kept:
            tensor = tensor._replace(sources=tuple(places[source] for source in tensor.sources))
        elif tensor.step.role != UPDATED:  # to the call that reads it, it comes from outside
            tensor = tensor._replace(step=TraceStep("given", GIVEN, Site()), sources=())
        shared.append(_without_small_fingerprint(tensor))
    return replace(
        trace,
        tensors=shared,
        results=frozenset(places[at] for at in trace.results & kept),
        is_thinned=trace.is_thinned or any(t.turn > last_turn and t.sources for t in tensors),
    )


def content(trace: LayerTrace) -> bytes:
    """Return a trace's file."""
    trace, redact = shared_tensors(trace), Redactor()
    numbers = {step: number for number, step in enumerate(dict.fromkeys(t.step for t in trace.tensors))}
    steps = []
    for step in numbers:
        site = _shared_site(step.site, redact)
        where = site.line, bool(site.own_line), site.module, site.kind, site.model
        steps.append([redact(step.name), step.role, *where, step.backward, step.output])
    tensors = [
        [numbers[t.step], *t[1:5], pack(t.fingerprint) if t.fingerprint else t.checksum, t.constants, t.key]
        for t in trace.tensors
    ]
    head = {
        "format": FORMAT,
        "version": VERSION,
        "machine": redact(trace.machine),
        "thinned": trace.is_thinned,
    }
    text = json.dumps(
        {**head, "steps": steps, "tensors": tensors, "results": sorted(trace.results)}, separators=(",", ":")
    )
    return gzip.compress(text.encode(), mtime=0)


class _StoredTrace(BaseModel):
    format: Literal["rocmlab layer trace"]
    machine: str
    thinned: bool
    steps: list[tuple[str, str, str, bool, str, str, str, bool, int]]
    tensors: list[
        tuple[NonNegativeInt, int, str, int, tuple[NonNegativeInt, ...], int | str | None, int, int]
    ]
    results: list[int]

    def trace(self) -> LayerTrace:
        """Return the trace, or raise ValueError if its parts do not fit together."""
        steps = []
        for name, role, line, is_own, module, kind, model, backward, output in self.steps:
            if role not in ROLES:
                raise ValueError(f"a step has the unknown role {role!r:.40}")
            site = Site(line, line if is_own else "", module, kind, model)
            steps.append(TraceStep(name, role, site, backward, output))
        tensors = []
        for place, (step, turn, dtype, size, sources, mark, *rest) in enumerate(self.tensors):
            if step >= len(steps) or any(source >= place for source in sources):
                raise ValueError(f"tensor {place} names a step or a source that does not come before it")
            fingerprint, checksum = (unpack(mark), None) if isinstance(mark, str) else ((), mark)
            tensors.append(
                TracedTensor(steps[step], turn, dtype, size, sources, fingerprint, checksum, *rest)
            )
        return LayerTrace(tensors, frozenset(self.results), self.machine, is_thinned=self.thinned)


def _text_of(path: Path, most_bytes: int) -> str:
    """Return the start of a file as text. A browser or a mail program may have unpacked it."""
    with path.open("rb") as file:
        is_packed = file.peek(2).startswith(_GZIP)
        data = (gzip.GzipFile(fileobj=file) if is_packed else file).read(most_bytes)
    return file_decoder(data).decode(data, True).lstrip("\ufeff")


def _file_of(name: str | os.PathLike[str]) -> Path:
    path = expand_home(name)
    return path / TRACE_FILE if path.is_dir() else path


def is_trace(name: object) -> bool:
    """Return whether this names a layer trace: by its name or its text, or as an answer's folder."""
    if not isinstance(name, (str, os.PathLike)):
        return False
    try:
        path = _file_of(name)
        if path.name == TRACE_FILE:
            return path.exists() or not expand_home(name).is_dir()
        if not path.is_file():  # a pipe can be read only once
            return False
        return bool(re.search(rf'"format"\s*:\s*"{FORMAT}"', _text_of(path, _USUAL_BYTES)))
    except (OSError, EOFError, ValueError, zlib.error):
        return False


def read_trace(name: str | os.PathLike[str]) -> LayerTrace:
    """Return the trace in a file, or in an answer's folder. Raise LabError if that is none."""
    path = _file_of(name)
    try:
        stored: Any = json.loads(_text_of(path, MOST_BYTES))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise LabError(f"{path} is damaged or cut short; have it sent again") from None
    except OSError as error:
        raise LabError(f"cannot read the layer trace {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise LabError(f"{path} is no layer trace, or is cut short: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise LabError(f"{path} is no layer trace; an investigation of a wrong result writes {TRACE_FILE}")
    if stored.get("version") != VERSION:
        raise LabError(
            f"{path} has version {stored.get('version')!r:.20} of the format; this rocmlab reads {VERSION}"
        )
    try:
        return _StoredTrace.model_validate(stored).trace()
    except ValidationError as error:
        problem = error.errors()[0]
        raise LabError(
            f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        ) from None
    except ValueError as error:
        raise LabError(f"{path} is damaged: {error}") from None
