"""The command line inside the test's own process, which spares the start of a Python."""

import subprocess
import sys

import pytest

from rocmlab.cli.main import main


def run_main(monkeypatch, capsys, *arguments):
    """Run `rocmlab` with these arguments, and return its exit status and what it printed."""
    monkeypatch.setattr(sys, "argv", ["rocmlab", *arguments])
    with pytest.raises(SystemExit) as end:
        main()
    return subprocess.CompletedProcess(arguments, end.value.code, *capsys.readouterr())
