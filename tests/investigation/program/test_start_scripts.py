"""Reading .sh and .bat files, and their fixed copies. No torch is imported."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rocmlab import LabError
from rocmlab.investigation.program import fixed_py
from rocmlab.investigation.program.builds import pythons_for
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import program_of
from rocmlab.model.read_only import is_read_only
from tests.programs import snapshot

SHOW = """
    import json, os, sys, torch
    print(json.dumps([torch.mended, os.environ.get("A"), os.path.basename(os.getcwd()), sys.argv[1:]]))
"""
CODE = Change(code="torch.mended += 1")


class Fp32(Change):
    removed_flags = {"--fp16-vae": 0}  # noqa: RUF012
    added_arguments = ("--fp32-vae",)


def executable(path):
    Path(path).chmod(0o755)


@pytest.fixture
def app(write, monkeypatch):
    """An application with a venv, in a folder whose name troubles shells."""
    folder = Path("my 100% äpp & co").absolute()
    for name in ("ROCMLAB_PYTHON", "VIRTUAL_ENV"):
        monkeypatch.delenv(name, raising=False)
    write(SHOW, folder / "main.py")
    write("library, mended = None, 0", folder / "torch.py")
    write(f'export VIRTUAL_ENV="{folder}/venv"\nPATH="$VIRTUAL_ENV/bin:$PATH"', folder / "venv/bin/activate")
    write('@set "PATH=%~dp0;%PATH%"', folder / "venv/Scripts/activate.bat")
    for python in ("bin/python", "Scripts/python.exe"):
        (folder / "venv" / python).symlink_to(sys.executable)
    executable(write(f"#!{sys.executable}\n", folder / "venv/bin/vllm"))
    return folder


def test_a_shell_script_gives_its_python_variables_flags_and_folder(app, write):
    write("export A=user B=gone\ndeclare -x C=$1\nFLAGS='--x --y'", app / "settings.sh")
    script = """\
        #!/bin/bash
        set -euo pipefail
        cd "$(dirname "${BASH_SOURCE[0]}")"
        source ./settings.sh
        source venv/bin/activate
        case "$(echo 'VGA Navi 21' | grep VGA | cut -d' ' -f2-)" in
            *"Navi 2"*) export HSA_OVERRIDE_GFX_VERSION=10.3.0;;
        esac
        command -v python > /dev/null || exit 1
        unset B HOME
        serve() {
            D="a b" exec env E=1 python -s -X utf8 main.py $FLAGS \\
                "$@" 2>&1 | tee log.txt
        }
        while true; do serve "$@"; sleep 5; done
    """
    program = program_of(write(script, app / "run.sh"), args=["one two"])
    assert (program.path, program.args) == (str(app / "main.py"), ["--x", "--y", "one two"])
    assert (program.folder, program.python_flags, program.name) == (app, ("-s", "-Xutf8"), "run.sh")
    assert pythons_for(program, [None]) == [str(app / "venv/bin/python")]
    assert pythons_for(program, [sys.executable]) == [sys.executable]
    set_by_it = {"A": "user", "C": "one two", "D": "a b", "E": "1", "HSA_OVERRIDE_GFX_VERSION": "10.3.0"}
    venv = {"VIRTUAL_ENV": str(app / "venv"), "PATH": f"{app}/venv/bin:{os.environ['PATH']}"}
    assert program.env == {**set_by_it, **venv, "HOME": None}
    assert program.notes == ()


def test_reading_a_shell_script_changes_nothing(app, write):
    write("open('installed', 'w'); print('x')", app / "install.py")
    write("print('gfx1100')", app / "detect.py")
    executable(write("#!/bin/sh\nrm main.py\necho x > main.py", app / "inner.sh"))
    script = """\
        . venv/bin/activate
        rm -f main.py; /bin/rm -f main.py; R=rm; $R main.py; command rm main.py; eval "rm main.py"
        echo x > main.py; { echo x; } >> main.py; : &> new; sed -i d main.py; sort -o main.py torch.py
        find . -name main.py -delete; ls | xargs rm; awk 'BEGIN { print 1 > "new" }'; cat <<E > new
        $(touch new)
        E
        trap 'rm main.py' EXIT
        ./inner.sh; bash -c 'rm main.py'; python install.py; python -m pip install nothing
        read -p "Go on? " answer
        export GPU=$(python detect.py) WROTE=$(python install.py)
        python main.py
    """
    write(script, app / "run.sh")
    before = snapshot(app)
    program = program_of(app / "run.sh")
    assert snapshot(app) == before
    assert program.env["GPU"] == "gfx1100" and "WROTE" not in program.env
    said = " ".join(program.notes)
    assert "run.sh, line 9 asks a question" in said and "not rm (run.sh, line 2)" in said
    assert "line 10 reads the output of a command that was not run" in said and "WROTE could not" in said


@pytest.mark.parametrize(
    "line",
    [
        "sed -n '1w x'",
        "sed s/a/b/e",
        "date -s 1",
        "ldconfig",
        "git pull",
        "rocm-smi --gpureset",
        "tail -f x",
        "./ls",
    ],
)
def test_a_tool_that_also_looks_is_not_run_to_change(line):
    assert not is_read_only(line.replace("'", "").split())


def test_conda_and_a_command(app, write):
    write(json.dumps({"env_vars": {"A": "state"}}), app / "conda/envs/rocm/conda-meta/state")
    write("export B=hook", app / "conda/envs/rocm/etc/conda/activate.d/x.sh")
    (app / "conda/envs/rocm/bin").symlink_to(app / "venv/bin")
    script = 'source conda/etc/profile.d/conda.sh\nconda activate rocm\nnohup vllm serve "my model" > log &'
    program = program_of(write(script, app / "serve.sh"))
    assert (program.command, program.args) == ("vllm", ["serve", "my model"])
    assert program.python == str(app / "conda/envs/rocm/bin/python")
    assert (program.env["A"], program.env["B"]) == ("state", "hook")


def test_a_bat_file_is_followed_into_the_one_that_it_calls(app, write):
    write("print('gfx103X and more')", app / "detect.py")
    user = """\
        @echo off
        set ARGS=--a "b c"
        set MIOPEN_FIND_MODE=2
        set HOME=
        git pull & del main.py > nul
        start "" http://127.0.0.1:8188
        call "%~dp0inner.bat" --from-user
    """
    inner = """\
        setlocal enabledelayedexpansion
        if not defined VENV (set "VENV=%~dp0%venv") else (set VENV=wrong)
        dir "%VENV%\\Scripts\\python.exe" >nul 2>&1
        if %ERRORLEVEL% == 0 goto :activate
        goto :eof
        :activate
        call "%VENV%\\Scripts\\activate.bat"
        for /f "tokens=1,*" %%a in ('python detect.py 2^>nul') do (
            rem a comment (with a bracket
            set "GPU=%%a" & set LATE=!GPU!& set EARLY=[%GPU%]
        )
        call :add --quad
        :again
        python -s main.py %ARGS% ^
            %*
        pause
        goto again
        :add
        if /I "!GPU:~0,6!"=="GFX103" set "ARGS=%ARGS% %~1"
        exit /b 0
    """
    write(inner, app / "inner.bat")
    program = program_of(write(user, app / "user.bat"), args=["--extra"])
    assert program.args == ["--a", "b c", "--quad", "--from-user", "--extra"]
    assert (program.folder, program.python) == (app, str(app / "venv/Scripts/python.exe"))
    wanted = {"MIOPEN_FIND_MODE": "2", "HOME": None, "GPU": "gfx103X", "LATE": "gfx103X", "EARLY": "[]"}
    assert program.env.items() >= wanted.items()
    assert program.notes == (
        "Of user.bat, only the start of main.py is run, and not git (user.bat, line 5) "
        "or del (user.bat, line 5).",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp850"])
@pytest.mark.parametrize("name", ["run.bat", "run.sh"])
def test_a_script_as_people_save_it(app, name, encoding):
    comment = "rem" if name == "run.bat" else "#"
    text = f"{comment} für später\r\nvenv/bin/python main.py --a\r\n"
    (app / name).write_bytes(text.encode(encoding))
    assert program_of(app / name).args == ["--a"]


@pytest.mark.parametrize(
    ("name", "text", "refusal"),
    [
        (
            "a.sh",
            "echo No venv\ndocker compose up",
            "without running docker .a.sh, line 2.*words were: No venv",
        ),
        ("a.sh", "python main.py\npython torch.py", "main.py .a.sh, line 1. and torch.py .a.sh, line 2"),
        ("a.sh", "\npython main.py --port $(curl x)", "line 2 needs what a.sh, line 2 prints"),
        ("a.sh", "\necho ${x:-`/bin/rm main.py`}", "line 2: rocmlab cannot read this line"),
        ("a.sh", "gone/bin/python main.py", "gone/bin/python, which is not there"),
        ("a.sh", "conda activate no-such-env", "environment no-such-env was not found"),
        ("a.bat", "zluda\\zluda.exe -- venv\\Scripts\\python.exe main.py", "through zluda.exe"),
        ("a.bat", "\nfor /r %%i in (*) do echo", "line 2: rocmlab cannot read"),
        ("a.bat", "python gone.py", "gone.py, which is not there"),
        ("a.bat", ":x\nping y\ngoto x", "without starting a Python program"),
    ],
)
def test_what_is_not_understood_is_refused_with_its_line(app, write, name, text, refusal):
    with pytest.raises(LabError, match=refusal):
        program_of(write(text, app / name))
    assert (app / "main.py").exists()


def test_a_scripts_secrets_are_masked(app, write):
    program = program_of(write("export HF_TOKEN=hunter22\npython main.py --api-key k3yk3y", app / "a.sh"))
    assert program.secrets.masked("hunter22 k3yk3y") == "REDACTED REDACTED"
    assert "k3yk3y" not in str(program.axes)
    assert "hunter22" not in fixed_py.launcher_text(Path("fixed.py"), CODE, [], program)


def write_copy(script, change, **options):
    program = program_of(script, **options)
    (python,) = pythons_for(program, [None])
    return fixed_py.write("the answer/fixed.py", change, [], python, program, overwrite=True)


@pytest.mark.parametrize(
    "start",
    [
        'A=1 exec python main.py --fp16-vae "$@"',
        'export A=1; time python main.py "$@"',
        'A=1 python -m main "$@" | cat',
        'S=main.py; env A=1 python "$S" "$@"',
        'cd venv; exec bash ../inner.sh "$@"',
    ],
)
def test_the_copy_of_a_shell_script_works_from_anywhere(app, write, start):
    write('cd ..; export A=1; python main.py "$@"', app / "inner.sh")
    text = f'#!/bin/sh\ncd "$(dirname "$0")"\n. venv/bin/activate\necho 0\n{start}\n'
    script = write(text, app / "run.sh")

    def run(file):
        return json.loads(subprocess.check_output([file.kept, "x y"], cwd="/").split(b"\n")[1])

    given = ["--fp16-vae"] * ("--fp16" in start)
    assert run(write_copy(script, CODE, args=["--tried"])) == [1, "1", app.name, [*given, "x y"]]
    file = write_copy(script, Fp32(env={"A": "$2 'x'"}))
    file.path.unlink()
    assert run(file) == [0, "$2 'x'", app.name, ["x y", "--fp32-vae"]]
    assert "add `--fp32-vae` to the command on line" in file.advice


def test_the_copy_of_a_bat_file_keeps_its_bytes_and_starts_the_same(app):
    lines = [
        "@echo off",
        "echo Größe",
        'set "A=%~dp0x"',
        "venv\\Scripts\\python.exe -s main.py --a",
        "pause",
        "",
    ]
    (app / "run.bat").write_bytes("\r\n".join(lines).encode("cp850"))
    file = write_copy(app / "run.bat", Fp32(env={"B": "50% & more"}))
    copy = file.kept.read_bytes()
    assert "echo Größe\r\n".encode("cp850") in copy and b"\n" not in copy.replace(b"\r\n", b"")
    assert b"-s main.py --a --fp32-vae\r\npause\r\n" in copy
    again = program_of(file.kept)
    assert (again.folder, again.env["A"], again.env["B"]) == (app, f"{app}/x", "50% & more")
    assert file.advice.startswith("Double-click fixed.bat") and "line 4 of run.bat" in file.advice
    assert program_of(write_copy(app / "run.bat", CODE).kept).path == str(file.path)


def test_the_copy_never_replaces_the_script(app, write):
    program = program_of(write("venv/bin/python main.py", app / "run.sh"))
    for name in ("run.py", "run.sh", "main.py"):
        with pytest.raises(LabError, match="is the program itself"):
            fixed_py.write(app / name, CODE, [], sys.executable, program, overwrite=True)
