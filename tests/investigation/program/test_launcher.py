"""These use a stand-in for torch, since what matters is when and where the lines run."""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from rocmlab import LabError
from rocmlab.investigation.program import fixed_py
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.fixed_py import shell_lines
from rocmlab.investigation.program.program import program_of
from rocmlab.model import shell

MARK = Change(env={"COMES": "a b", "GOES": None}, code="torch.mended += 1")
SHOW = (
    "import json, os, sys, torch\nprint(json.dumps([torch.mended, os.environ.get('COMES'), sys.argv[1:]]))\n"
)


@pytest.fixture(autouse=True)
def torch(write, monkeypatch):
    write("library, mended = None, 0", "torch.py")
    monkeypatch.setenv("GOES", "1")


def run(*words, flags=(), **options):
    ran = subprocess.run([sys.executable, "-B", *flags, *words], capture_output=True, text=True, **options)
    assert ran.stderr == ""
    return [json.loads(line) for line in ran.stdout.splitlines()]


def fixed(script=None, change=MARK, **more):
    program = program_of(script, **more) if script or more else None
    return fixed_py.write("fixed.py", change, ["Why."], sys.executable, program, overwrite=True)


@pytest.mark.quick
def test_it_takes_only_the_arguments_that_it_is_given(write):
    file = fixed(write(SHOW + "assert 'GOES' not in os.environ"), args=["--epochs", "1"])
    assert run("fixed.py", "x y") == [[1, "a b", ["x y"]]]
    assert run("fixed.py") == [[1, "a b", []]]
    assert "--epochs" not in file.source


class Flags(Change):
    """As an application's switch would make it."""

    removed_flags = {"--fp16-vae": 0, "--backend": 1, "--fast": 1}  # noqa: RUF012
    added_arguments = ("--fp32-vae", "--backend", "math")


@pytest.mark.quick
def test_flags_are_taken_off_and_added_once(write):
    fixed(write(SHOW), Flags(env={"PYTHONHASHSEED": "0"}))  # for which it starts Python again
    given = ["--fp16-vae", "a", "--backend", "flash", "b", "--backend=ck", "c", "--fast", "--port", "1"]
    assert run("fixed.py", *given)[0][2] == ["a", "b", "c", "--port", "1", "--fp32-vae", "--backend", "math"]


def test_it_runs_in_the_folder_that_it_is_started_in(write):
    fixed(write("import json, os; print(json.dumps(os.listdir()))"))
    write("", "elsewhere/here")
    assert run(Path("fixed.py").absolute(), cwd="elsewhere") == [["here"]]


def test_in_a_copied_project_it_runs_the_copy(write):
    program = program_of(write("print(1)", "project/train.py"))
    fixed_py.write("project/answer/fixed.py", MARK, [], sys.executable, program)
    shutil.copytree("project", "copy")
    write("print(2)", "copy/train.py")
    shutil.copy("project/answer/fixed.py", "moved.py")
    assert [run(name) for name in ("copy/answer/fixed.py", "moved.py")] == [[2], [1]]


def test_without_a_program_it_runs_any(write):
    write(SHOW, "package/__main__.py")
    fixed()
    assert run("fixed.py", write(SHOW), "a") == run("fixed.py", "-m", "package", "a") == [[1, "a b", ["a"]]]
    assert (
        "Name the program"
        in subprocess.run([sys.executable, "fixed.py"], capture_output=True, text=True).stderr
    )


def test_it_runs_a_command_as_pip_installs_it_on_windows():
    with Path("tool.exe").open("wb") as file:
        file.write(b"MZ\0\0#!python.exe\n")
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("__main__.py", "import sys; sys.path.insert(0, '.')\n" + SHOW)
    fixed("tool.exe")
    assert run("fixed.py", "a") == [[1, "a b", ["a"]]]


FAMILY = """
    import multiprocessing, subprocess, sys
    sys.path.insert(0, ".")
    def show():
        import torch
        print(torch.mended, flush=True)
    if __name__ == "__main__":
        for method in multiprocessing.get_all_start_methods():
            child = multiprocessing.get_context(method).Process(target=show)
            child.start()
            child.join()
        code = "import torch; print(torch.mended)"
        again = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"
        subprocess.run([sys.executable, "-B", "-c", again])
"""


@pytest.mark.quick
@pytest.mark.parametrize("flags", [[], ["-I"]], ids=["plain", "embedded"])
def test_every_child_is_mended_once_and_nothing_is_left_behind(write, monkeypatch, flags):
    fixed(write(FAMILY))
    with tempfile.TemporaryDirectory() as temporary:  # a socket's path must be short
        monkeypatch.setenv("TMPDIR", temporary)
        assert run("fixed.py", flags=flags) == [1, 1, 1, 1]
        assert not list(Path(temporary).glob("fixed-*"))


def test_the_users_own_sitecustomize_still_runs_in_a_child(write, monkeypatch):
    write("print(7, flush=True)", "site/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    fixed(write("import subprocess, sys; subprocess.run([sys.executable, '-B', 'show.py'])"))
    write(SHOW, "show.py")
    assert run("fixed.py") == [7, 7, [1, "a b", []]]


def test_a_variable_that_is_read_as_python_starts_takes_effect(write):
    fixed(
        write("import sys; print(sys.flags.hash_randomization); sys.exit(5)"),
        Change(env={"PYTHONHASHSEED": "0"}),
    )
    ran = subprocess.run([sys.executable, "fixed.py"], capture_output=True, text=True)
    assert (ran.stdout, ran.returncode) == ("0\n", 5)


def test_text_stays_text(write):
    nasty = "\u00e9'\"\\\n\rimport os; os._exit(9) # %PATH% $(exit 9) {}"
    program = program_of(write(SHOW, "a'\n\u00e9 #.py"), args=[nasty])
    file = fixed_py.write(
        "fix $x.py", Change(env={"COMES": nasty}), [nasty, "coding: utf-7"], sys.executable, program
    )
    assert file.source.isascii()
    assert run(file.path, nasty) == [[0, nasty, [nasty]]]
    assert json.loads(subprocess.check_output(["sh", "-c", file.lines["sh"], "sh", "a b"]))[2] == ["a b"]
    lines = shell_lines(Change(env={"COMES": nasty}))
    assert "bat" not in lines
    assert subprocess.check_output(["sh", "-c", lines["sh"] + '\nprintf %s "$COMES"']).decode() == nasty


def test_the_lines_for_a_bat_file():
    assert shell_lines(Change(env={"A": "50%&", "B": None}))["bat"] == 'set "A=50%%&"\nset "B="'
    assert shell_lines(Change(env={"A": "\u00e9"}))["bat"].startswith("chcp 65001")
    assert shell_lines(MARK) == {}  # variables alone would not do
    started = shell_lines(MARK, r"C:\My 100%\python.exe", r"C:\fixed.py")["bat"]
    assert started == r'"C:\My 100%%\python.exe" "C:\fixed.py" %*'


@pytest.mark.parametrize(
    ("python", "typed"),
    [
        (r"C:\Comfy\python.exe", r"C:\Comfy\python.exe"),
        (r"C:\Comfy (1)\python.exe", r'cmd /c call "C:\Comfy (1)\python.exe"'),
        (r"C:\100% AI\python.exe", r'"C:\100"^%" AI\python.exe"'),
    ],
)
def test_the_command_for_a_windows_terminal(python, typed, monkeypatch):
    monkeypatch.setattr(shell, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setenv("PROMPT", "$P$G")
    assert shell.command([python, r"C:\a b\fixed.py"]) == rf'{typed} "C:\a b\fixed.py"'


def test_it_replaces_no_file_unasked_and_never_the_program(write):
    program = program_of(write("mine"))
    with pytest.raises(LabError, match="is the program itself"):
        fixed_py.write(program.path, MARK, [], sys.executable, program, overwrite=True)
    with pytest.raises(LabError, match="exists"):
        fixed_py.write("torch.py", MARK, [], sys.executable, program)
    assert Path(program.path).read_text() == "mine"


RESTARTS = """
    import json, os, subprocess, sys
    sys.path.insert(0, ".")
    import torch
    print(json.dumps([torch.mended, sys.argv[1:]]), flush=True)
    if not os.path.exists("restarted"):
        open("restarted", "w").close()
        again = [sys.executable, *{flags}, *sys.argv]
        {restart}
"""


@pytest.mark.parametrize("flags", [["-B"], ["-B", "-X", "utf8", "-E"]], ids=["plain", "embedded"])
@pytest.mark.parametrize(
    "restart",
    [
        "os.execv(sys.executable, again)",
        "os.execle(sys.executable, *again, {'PYTHONPATH': 'own'})",
        "subprocess.run(again, env={b'PYTHONPATH': b'own'})",
        "subprocess.Popen(again)",
    ],
)
def test_the_fix_survives_a_restart_and_is_applied_once(write, monkeypatch, tmp_path, flags, restart):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    fixed(write(RESTARTS.format(flags=flags, restart=restart)), Flags(code=MARK.code))
    assert run("fixed.py", "a", flags=flags) == [[1, ["a", *Flags.added_arguments]]] * 2
    if "exec" in restart:
        assert not list(tmp_path.glob("fixed-*"))


def test_an_embedded_python_is_started_without_the_users_packages(write):
    write("", "py/python312._pth")
    for python in (r"C:\Comfy\python_embeded\python.exe", "py/python.exe"):
        assert shell.command([python, "fixed.py"], "cmd") == f"{python} -s fixed.py"
        assert shell.command([python, "-s", "fixed.py"], "cmd") == f"{python} -s fixed.py"
    assert shell.command(["other/python.exe", "fixed.py"], "cmd") == "other/python.exe fixed.py"
