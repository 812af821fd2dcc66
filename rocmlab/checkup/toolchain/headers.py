"""rocmlab's small C++ headers, for a hipRTC that finds none: writing them, and naming their folder."""

from __future__ import annotations

import os
from pathlib import Path

from rocmlab.checkup.toolchain.site import Site
from rocmlab.diagnosis.findings import Action
from rocmlab.model.errors import LabError
from rocmlab.model.resources import DATA
from rocmlab.model.words import is_in_notebook

# hipRTC alone reads it, on every system. ROCM_PATH would mislead other libraries, would come before a real
# C++ library, and is no longer an include folder to the newest MIOpen.
VARIABLE = "HIPRTC_COMPILE_OPTIONS_APPEND"
_NAME = "rocmlab-headers"


def _files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (DATA / "headers").iterdir()}


def flag(folder: Path | str) -> str:
    """The folder is searched last, so a real C++ library always wins."""
    return f"-idirafter{folder}"


def setting(folder: Path, site: Site) -> str:
    """The variable's value, with what it holds already."""
    words = site.environ.get(VARIABLE, "").split()
    return " ".join(words if flag(folder) in words else (*words, flag(folder)))


def _can_be_named(folder: Path, site: Site) -> bool:
    """hipRTC splits the variable at spaces, and on Windows does not read it as Unicode."""
    return len(str(folder).split()) == 1 and (site.os != "windows" or str(folder).isascii())


def _suggestion(site: Site) -> Path:
    home = Path.home()
    return home / _NAME if _can_be_named(home, site) else Path(home.anchor, _NAME)


def checked(given: str | os.PathLike[str], site: Site) -> Path:
    """The folder, if the headers can go there without harm."""
    folder = Path(os.path.realpath(os.path.expanduser(given)))  # noqa: PTH111
    other = f"name another, such as {_suggestion(site)}"
    if not _can_be_named(folder, site):
        kinds = "a space or an accent" if site.os == "windows" else "a space"
        raise LabError(f"hipRTC cannot be told of {folder}, since it has {kinds} in it; {other}")
    for root in filter(None, (site.prefix, site.torch_folder, *site.sdks)):
        if folder.is_relative_to(os.path.realpath(root)):
            raise LabError(f"{folder} is in the environment under test, which is never changed; {other}")
    ours = _files()
    try:
        held = sorted(folder.iterdir()) if folder.exists() else []
        foreign = [
            path.name for path in held if path.name not in ours or path.read_bytes() != ours[path.name]
        ]
    except OSError as error:
        raise LabError(f"cannot use {folder}: {error.strerror}; {other}") from None
    if foreign:
        raise LabError(f"{folder} already holds {foreign[0]}, and nothing is overwritten; name a new folder")
    return folder


def write(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in _files().items():
            if not (folder / name).exists():
                (folder / name).write_bytes(text)
    except OSError as error:
        raise LabError(f"cannot write the headers to {folder}: {error.strerror}") from None


def offer(site: Site, gfx: str) -> Action:
    text = (
        "rocmlab's own four small headers make it compile here. They need no administrator and no download. "
        "This writes them to a new folder, compiles again, and gives the one variable to set."
    )
    given = {"headers": str(_suggestion(site)), "gfx": gfx, "python": site.python}
    if is_in_notebook():
        arguments = ", ".join(f"{name}={value!r}" for name, value in given.items())
        return Action(text, python=f'rocmlab.probe("hiprtc", {arguments})')
    flags = (word for name, value in given.items() for word in (f"--{name}", value))
    return site.action(text, ["rocmlab", "probe", "hiprtc", *flags])


def ways_to_use(folder: Path, site: Site) -> tuple[Action, ...]:
    value = setting(folder, site)
    now = "Set this variable, and start your program from the same terminal."
    if site.os == "windows":
        shell = [
            site.action(now, env={VARIABLE: value}),
            site.action("To keep it for every terminal that you open later:", ["setx", VARIABLE, value]),
        ]
    else:
        shell = [site.action(f"{now} To keep it, add the line to ~/.bashrc.", env={VARIABLE: value})]
    lines = f"import os\nos.environ[{VARIABLE!r}] = {value!r}"
    return (*shell, Action("Or put this at the top of your program, before it imports torch:", python=lines))
