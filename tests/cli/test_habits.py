"""--version and the Tab key."""

import os
import shlex
import shutil
import sys
from importlib.metadata import version

import pytest

from rocmlab.cli import main
from rocmlab.model.errors import LabError
from tests.cli.terminal import Terminal


def test_the_version_is_the_installed_one(cli):
    for arguments in (["--version"], ["--version", "doctor"]):
        done = cli(*arguments)
        assert (done.returncode, done.stdout) == (0, f"rocmlab {version('rocmlab')}\n")


@pytest.mark.skipif(not shutil.which("bash"), reason="no bash")
def test_tab_completes_in_bash(tmp_path):
    (command := tmp_path / "rocmlab").write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m rocmlab "$@"'
    )
    command.chmod(0o755)
    (tmp_path / "train.py").touch()
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "PS1": "ready> ", "HOME": str(tmp_path)}
    with Terminal(["bash", "--norc", "-i"], tmp_path, 200, env) as bash:
        bash.type("rocmlab --install-completion; . ~/.bashrc; PS1='set''> '\n")
        bash.shows("set>$")
        for typed, completed in {
            "inv": "investigate",
            "run layern": "run layernorm",
            "run conv --dtype float32,bf": "run conv --dtype float32,bfloat16",
            "run trai": "run train.py",
            "run train.py --switch ven": "run train.py --switch vendor",
            "study rep": "study reported",
            "notebook start": "notebook start_here",
        }.items():
            bash.type(f"rocmlab {typed}\t")
            bash.shows(f"rocmlab {completed}$")
            bash.type("\x01#\n")


@pytest.mark.parametrize(("line", "word", "offered"), [("hunt", "al", "all"), ("run", "S", "")])
def test_powershell_is_answered_in_its_own_form(cli, line, word, offered):
    asked = {"_TYPER_COMPLETE_ARGS": f"rocmlab {line} {word}", "_TYPER_COMPLETE_WORD_TO_COMPLETE": word}
    done = cli(env={**os.environ, "_ROCMLAB_COMPLETE": "complete_powershell", **asked})
    assert (done.returncode, done.stdout.partition(":::")[0].strip()) == (0, offered)


def test_completion_is_not_installed_at_the_price_of_the_execution_policy(monkeypatch):
    with monkeypatch.context() as windows, pytest.raises(LabError, match="--show-completion"):
        windows.setattr(sys, "platform", "win32")
        main._refuse_completion_in_powershell(["--install-completion"])
