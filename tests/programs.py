"""Helpers for tests that run a user's program."""

import hashlib
import json
import sys
from pathlib import Path

from rocmlab.engine.stop import Stop
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import program_of
from rocmlab.investigation.program.run import run_program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits

# A cache outlasts a run, as nothing else does. So that is where a test's program leaves word for the next
# run.
CACHE = "__pycache__"
# Lines that set `n` to the number of this run.
COUNT = (
    f"import os; os.makedirs({CACHE!r}, exist_ok=True); runs = open('{CACHE}/runs', 'a+')\n"
    "runs.write('.'); runs.seek(0); n = len(runs.read()); runs.close()\n"
)


def runs_made(folder="."):
    counter = Path(folder, CACHE, "runs")
    return len(counter.read_text()) if counter.exists() else 0


def run_once(script, watch=None, limits=None, **options):
    """Run a script once, under the tests' Python."""
    program = program_of(script, **options).under(sys.executable)
    with Session(program) as session:
        return run_program(program, Change(), limits or Limits(call_seconds=120), watch, session, Stop())


def snapshot(folder, without=()):
    """Return what a user could see of a folder: names, modes, links, and each file's bytes and time."""
    found = {}
    for path in sorted(Path(folder).rglob("*")):
        name = path.relative_to(folder)
        if CACHE in name.parts or name.parts[0] in without:
            continue
        status = path.lstat()
        if path.is_symlink():
            found[name.as_posix()] = f"-> {path.readlink()}"
        elif path.is_dir():
            found[name.as_posix()] = oct(status.st_mode)
        else:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
            found[name.as_posix()] = (digest, oct(status.st_mode), status.st_mtime_ns)
    return found


def notebook_text(*cells):
    """A notebook with these code cells, each after a cell of text."""
    kinds = ("markdown", "code")
    listed = [
        {"cell_type": kind, "metadata": {}, "source": text.splitlines(True)}
        for text in cells
        for kind in kinds
    ]
    return json.dumps({"nbformat": 4, "cells": listed}, ensure_ascii=False)
