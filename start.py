"""Set rocmlab up in .venv and open the lab: `python start.py`. Or run the tests: `python start.py test`.

`python start.py test --quick` runs a part of them that touches every folder, in under three minutes.
`python start.py test --device cuda [--python PATH]` runs them on a GPU, and leaves one file to send.

Nothing is installed into the Python that runs this script. If it has torch, that torch is what the lab
investigates, until another is chosen there; otherwise .venv gets one of its own.

Any Python from 3.6 on can run it, an embedded one too. So it has no `from __future__ import annotations`.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import io
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"  # the release that the tests expect
LAB = ("--editable", str(ROOT))
TESTING = ("--editable", f"{ROOT}[test,ray]")
DEVICE_TESTING = ("hypothesis", "pytest", "pytest-timeout", "pytest-xdist")  # and the lab, but no torch
LAB_PYTHONS = ">=3.10,<3.14"  # the newest may have no torch yet
HAS_DEVICE = """
import sys, torch
device = sys.argv[1]
if device != "cpu":
    count = torch._C._cuda_getDeviceCount() if torch.cuda.is_available() else 0  # amdsmi's may be wrong
    if int(device.partition(":")[2] or 0) >= count:
        sys.exit(f"its torch {torch.__version__} sees {count or 'no'} GPU(s)")
"""
IMPORT_S = 300  # for torch, from a cold disk
TEST_S = 1800  # for one test on a device: MIOpen compiles its kernels, and Windows starts every worker anew


def call(*command: object, **variables: str) -> int:
    return subprocess.call([str(word) for word in command], env={**os.environ, **variables})


def run(*command: object) -> None:
    status = call(*command)
    if status:
        sys.exit(status)


def leave_ctrl_c_to_children() -> None:
    """JupyterLab asks before it stops, and pytest ends its workers."""
    signal.signal(signal.SIGINT, lambda *_: None)


def venv_by_uv(python: str) -> bool:
    """uv copies an embedded Python, and finds or downloads a newer one. It is not kept."""
    with tempfile.TemporaryDirectory(prefix="rocmlab-") as tools:
        install = ("-B", "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
        uv = Path(tools, "bin", "uv")
        # pip, unlike `uv venv --seed`, knows the user's mirror and proxy.
        return not (
            call(sys.executable, *install, "--target", tools, "uv", "pip")
            or call(uv, "venv", "--quiet", "--no-cache", "--allow-existing", "--python", python, VENV)
            or call(PYTHON, *install, "--ignore-installed", "pip", PYTHONPATH=tools)
        )


def other_way() -> str:
    if os.name == "nt":
        how = (
            "Paste this into cmd. It installs Python for you alone, and opens the lab:\n"
            "winget install --exact --id Python.Python.3.12 --scope user"
            r' & "%LOCALAPPDATA%\Programs\Python\Python312\python.exe"'
        )
    else:
        how = "Install Python 3.12 with your system's package manager, then run:\npython3.12"
    return f'{how} "{ROOT / "start.py"}"' + (f' --python "{sys.executable}"' if has_torch() else "")


def make_venv() -> None:
    if PYTHON.exists() and (VENV / "pyvenv.cfg").exists() and any(VENV.glob("*/pip*")):
        return
    if sys.version_info < (3, 10):
        print("The lab needs Python 3.10 or later. uv will find one, or download one for you.", flush=True)
        made = venv_by_uv(LAB_PYTHONS)
    elif not importlib.util.find_spec("venv"):
        print(f"Copying this embedded Python, without its packages, into {VENV}", flush=True)
        made = venv_by_uv(sys.executable)
    else:
        return run(sys.executable, "-m", "venv", VENV)
    if not made:
        sys.exit(f"\n{VENV} could not be made, for the reason above. {other_way()}")


def spell_root_in_ascii() -> None:
    """pip writes a .pth file in UTF-8. Python before 3.12.4 reads it in the code page, and may die of it."""
    packages = "Lib/site-packages" if os.name == "nt" else "lib/*/site-packages"
    for file in VENV.glob(f"{packages}/*rocmlab.pth"):
        if not file.read_bytes().isascii():
            file.write_text(os.path.relpath(ROOT, file.parent), encoding="ascii")


def stamp(*requirements: str) -> Path:
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr(requirements).encode())
    return VENV / f"installed-{digest.hexdigest()[:16]}"


def install(*requirements: str) -> None:
    """Once for each state of pyproject.toml, so that later starts need no network."""
    make_venv()
    spell_root_in_ascii()
    if not stamp(*requirements).exists():
        names = ", ".join(word for word in requirements if not word.startswith("-"))
        print(f"Installing {names} into {VENV}", flush=True)
        run(PYTHON, "-m", "pip", "install", "--quiet", *requirements)
        spell_root_in_ascii()
        stamp(*requirements).touch()


def has_torch() -> bool:
    return sys.version_info >= (3, 9) and bool(importlib.util.find_spec("torch"))  # workers need 3.9


def venv_has_torch() -> bool:
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
    return PYTHON.exists() and call(PYTHON, "-c", probe) == 0


def lab_remembers(arguments: "list[str]") -> bool:
    """Whether the user has chosen a Python in the lab before, and it is still there."""
    from rocmlab.engine.interpreter import read_remembered_python

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--dir", default="rocmlab-notebooks")
    found = read_remembered_python(Path(parser.parse_known_args(arguments)[0].dir).expanduser())
    return bool(found and found.chosen and Path(found.python).exists())


def refuse(reason: str) -> NoReturn:
    print(f"No test was run: {reason}", file=sys.stderr)
    sys.exit(2)


def python_with(device: str, given: "str | None") -> str:
    """Refuses one that lacks the device, before anything is installed."""
    from rocmlab.engine.interpreter import find_python  # these two need only the standard library
    from rocmlab.model.errors import LabError

    given = given or os.environ.get("ROCMLAB_PYTHON")
    if not (given or has_torch() or venv_has_torch()):
        refuse(f"{sys.executable} has no torch. Name the Python that has yours: --python PATH")
    try:
        python = find_python(given or (sys.executable if has_torch() else PYTHON))
        command = [python, "-B", "-c", HAS_DEVICE, device]
        asked = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=IMPORT_S)
    except (LabError, OSError) as error:
        refuse(str(error))
    except subprocess.TimeoutExpired:
        refuse(f"{python} did not list its devices in {IMPORT_S} s. `rocmlab doctor` looks for the cause.")
    if asked.returncode:
        said = asked.stderr.strip().rpartition("\n")[2] or f"it ended with status {asked.returncode}"
        advice = "--python names another Python, and `rocmlab doctor` looks for the cause."
        refuse(f"{python} cannot use the device {device}: {said}\n{advice}")
    return python


def test_on(device: str, given: "str | None", arguments: "list[str]") -> NoReturn:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        refuse(f"unknown device {device!r}; choose from cpu, cuda, cuda:N (ROCm GPUs are cuda too)")
    python = python_with(device, given)
    report = Path(os.environ.get("ROCMLAB_TEST_REPORT") or ROOT / "rocmlab-tests.txt").absolute()
    try:
        # An earlier run's pass must not outlast a failed installation.
        report.write_text("INCOMPLETE: no test has run. pytest has not started.\n", encoding="utf-8")
    except OSError as error:
        refuse(f"cannot write {report}: {error.strerror}")
    print(f"Testing {device} under {python}. {report} is kept up to date.", flush=True)
    status = 2
    try:
        with contextlib.suppress(SystemExit):  # pip has said why
            if not stamp(*TESTING).exists():
                install(*LAB)
                install(*DEVICE_TESTING)
            chosen = {"DEVICE": device, "PYTHON": python, "REPORT": str(report)}
            env = {**os.environ, **{f"ROCMLAB_TEST_{name}": value for name, value in chosen.items()}}
            # One at a time, so that the tests start in their order.
            options = ["--numprocesses=2", "--maxschedchunk=1", f"--timeout={TEST_S}", "--tb=short"]
            leave_ctrl_c_to_children()
            status = subprocess.call([str(PYTHON), "-m", "pytest", *options, *arguments], cwd=ROOT, env=env)
    finally:
        print(f"\nThe file to send us, with names and secrets removed:\n{report}", flush=True)
    sys.exit(status if status == 0 or (status == 1 and report.read_bytes().startswith(b"FAILED")) else 2)


def main(arguments: "list[str]") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.version_info >= (3, 7):
        sys.stdout.reconfigure(errors="backslashreplace")  # into a file, Windows writes its code page
    if sys.version_info < (3, 9):  # noqa: UP036  # it cannot import rocmlab, and its torch cannot be tested
        make_venv()
        leave_ctrl_c_to_children()
        sys.exit(call(PYTHON, ROOT / "start.py", *arguments))
    sys.path.insert(0, str(ROOT))  # an embedded Python does not look beside the script
    testing = arguments[:1] == ["test"]
    if testing:
        parser = argparse.ArgumentParser("start.py test", add_help=False, allow_abbrev=False)
        parser.add_argument("--device")
        parser.add_argument("--python")
        parser.add_argument("--quick", action="store_true")
        asked, rest = parser.parse_known_args(arguments[1:])
        if asked.quick:
            rest = ["-m", "quick", *rest]
        if asked.device is not None:
            test_on(asked.device, asked.python, rest)
        if asked.python is not None:
            refuse("--python needs a device to test: add --device cuda")
    install(*(TESTING if testing else LAB))
    chosen = "ROCMLAB_PYTHON" in os.environ or any(word.startswith("--python") for word in arguments)
    chosen = chosen or (not testing and lab_remembers(arguments))
    if not testing and not chosen and has_torch():
        arguments, chosen = [*arguments, "--python", sys.executable], True
    if (testing or not chosen) and not venv_has_torch():
        run(PYTHON, "-m", "pip", "install", "--quiet", TORCH)
    if testing:
        os.chdir(ROOT)
        run(PYTHON, "-m", "pytest", "--numprocesses=2", "--dist=worksteal", *rest)
    else:
        leave_ctrl_c_to_children()
        run(PYTHON, "-m", "rocmlab", "lab", *arguments)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
