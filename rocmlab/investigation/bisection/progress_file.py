"""What an unfinished bisection has learnt, kept so that the same command resumes it."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rocmlab.engine import undo
from rocmlab.engine.outputs import write_whole
from rocmlab.investigation.bisection.search import VersionRuns
from rocmlab.model.codec import decode_machine, decode_result, encode


@dataclass
class BisectionProgress:
    """The runs so far, and how they are judged."""

    runs: dict[str, VersionRuns] = field(default_factory=dict)  # by version
    watched: bool = False  # the program ends well, and only the recorder sees its fault
    gpu_risk: str = ""  # how a run has hung or faulted the GPU, if one has
    made: list[str] = field(default_factory=list)  # the side environments that the bisection has made


def progress_path(identity: object) -> Path:
    """Return the file for the bisection that these JSON values describe."""
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    return undo.state_folder() / "bisections" / f"{digest}.json"


def save_progress(path: Path, progress: BisectionProgress) -> None:
    """Write the progress, whole or not at all."""
    write_whole(path, json.dumps(encode(progress)))


def read_progress(path: Path) -> BisectionProgress:
    """Return what a file holds. If there is none, or it is damaged, the bisection starts anew."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        saved = json.loads(path.read_bytes())
        for version, runs in saved["runs"].items():
            runs["result"] = runs["result"] and decode_result(runs["result"])
            runs["machine"] = runs["machine"] and decode_machine(runs["machine"])
            saved["runs"][version] = VersionRuns(**runs)
        return BisectionProgress(**saved)
    return BisectionProgress()
