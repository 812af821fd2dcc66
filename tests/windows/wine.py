"""A Windows machine for one test: a Wine prefix of its own, linked to what .ci/windows has installed."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath

import psutil

ROOT = Path(__file__).parents[2]
WINE, SERVER = "/usr/lib/wine/wine64", "/usr/lib/wine/wineserver"
# In UTF-8, Á has a byte that cp1252 cannot read. And cp1252 cannot write ł.
HOME = PureWindowsPath(r"C:\users\Ángel y Michał")
CHECKOUT = HOME / "rocmlab"
PORTABLE = HOME / "ComfyUI_windows_portable"
EMBEDDED = PORTABLE / "python_embeded/python.exe"
PYTHON = PureWindowsPath(r"C:\Python311\python.exe")
# Python cannot start with a Linux file or /dev/null for a standard stream, so it always gets pipes.
_PIPED = ("bash", "-o", "pipefail", "-c", ': | "$@" 2>&1 | cat', "-")
_PASSED_ON = ("PATH", "HOME", "XDG_RUNTIME_DIR", "OMP_NUM_THREADS", "OMP_WAIT_POLICY")


def clone(folder):
    """Of the working tree, as far as start.py needs it."""
    for name in ("rocmlab", "data", "notebooks"):
        shutil.copytree(
            ROOT / name, folder / name, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.pyc")
        )
    for name in ("start.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)


class Windows:
    def __init__(self, installed, prefix):
        self.prefix = prefix
        shutil.copytree(installed / "prefix", prefix, symlinks=True, ignore=shutil.ignore_patterns("windows"))
        with (prefix / "user.reg").open("a") as registry:
            temporary = "".join(f"\\x{ord(letter):04x}" for letter in str(HOME / "Temp"))
            registry.write(f'\n[Environment]\n"TEMP"="{temporary}"\n"TMP"="{temporary}"\n')
        for folder in (PORTABLE / "ComfyUI", HOME / "Temp"):
            self.path(folder).mkdir(parents=True)
        self.path("C:/windows").symlink_to(installed / "prefix/drive_c/windows")
        for python in (PYTHON, EMBEDDED):
            self.path(python.parent).symlink_to(installed / python.parent.name)
        self.home = self.path(HOME)
        self.env = {
            **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
            **dict(line.split("=", 1) for line in (installed / "environment").read_text().splitlines()),
            "LANG": "C.UTF-8",  # of file names here; it gives Windows cp1252
            "WINEPREFIX": str(prefix),
            "USER": HOME.name,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": (installed / "wheels").as_uri().replace("///", "///Z:/"),
            "PIP_COMPILE": "0",  # most of the lab's packages are never imported
        }

    def path(self, on_c):
        return self.prefix.joinpath("drive_c", *PureWindowsPath(on_c).parts[1:])

    def command(self, *words, **variables):
        """For Linux to run. It needs no variable of the caller's."""
        settings = (f"{name}={value}" for name, value in {**self.env, **variables}.items())
        return ["env", "--ignore-environment", *settings, *_PIPED, WINE, *map(str, words)]

    def run(self, *words, status=0, **variables):
        """In HOME. Returns all that the program printed."""
        ended = subprocess.run(self.command(*words, **variables), cwd=self.home, capture_output=True)
        said = ended.stdout.decode(errors="replace")
        assert ended.returncode == status, said
        return said

    def pythons(self):
        """Their Linux process ids. Wine's processes are nobody's children."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.name() == "python.exe" and process.environ().get("WINEPREFIX") == str(self.prefix):
                    yield process.pid

    @contextmanager
    def running(self):
        """Wine's services start apart, or they would hold the first program's pipes open."""
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        try:
            for command in ([SERVER, "--persistent"], [WINE, "wineboot"]):
                subprocess.run(command, env=self.env, check=True, **quiet)
            yield self
        finally:
            subprocess.run([SERVER, "--kill"], env=self.env)
