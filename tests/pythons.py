"""Folders laid out as Python environments are. Their Pythons are empty files."""

import os

from rocmlab.knowledge.applications import applications

ROCM = "__version__ = '2.9.1+rocm7.2.1'\ncuda: Optional[str] = None\nhip: Optional[str] = '7.2.53211'\n"
CUDA = "__version__ = '2.4.1+cu124'\ncuda: Optional[str] = '12.4'\nhip: Optional[str] = None\n"
_USUAL = ("Scripts/python.exe", "Lib") if os.name == "nt" else ("bin/python", "lib/python3.12")


def environment(folder, torch="", layout=_USUAL):
    """`torch` is the text of its version.py. Returns its Python."""
    python, package = folder / layout[0], folder / layout[1] / "site-packages/torch"
    python.parent.mkdir(parents=True)
    python.touch(0o755)
    if torch:
        package.mkdir(parents=True)
        (package / "version.py").write_text(torch, encoding="utf-8")
    return str(python)


def application(folder, name="comfyui"):
    """Lays out the empty files by which an application is known. Returns its folder."""
    for file in applications()[name].folder.files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    return folder


def comfyui_portable(folder):
    application(folder / "ComfyUI")
    return environment(folder / "python_embeded", ROCM, ("python.exe", "Lib"))


def waiting(file):
    """A program that writes its process id to `file`, and then hangs."""
    part = f"{file}.part"
    told = f"open({part!a}, 'w').write(str(os.getpid()))\nos.replace({part!a}, {str(file)!a})"
    return f"import os, time\n{told}\ntime.sleep(600)\n"
