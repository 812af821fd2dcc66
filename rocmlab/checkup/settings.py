"""Checks of the environment's variables and of MIOpen's folders."""

from __future__ import annotations

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path

import psutil

from rocmlab.checkup.report import Answer
from rocmlab.checkup.survey import Survey
from rocmlab.checkup.toolchain.site import Site
from rocmlab.knowledge.variables import lookup, variables

_SLOW = (  # debugging aids that are easily left on
    "AMD_SERIALIZE_KERNEL",
    "AMD_SERIALIZE_COPY",
    "HIP_LAUNCH_BLOCKING",
    "CUDA_LAUNCH_BLOCKING",
    "MIOPEN_DISABLE_CACHE",
    "MIOPEN_CHECK_NUMERICS",
    "PYTORCH_NO_HIP_MEMORY_CACHING",
)
_OFF = ("", "0", "no", "off", "false", "disable", "disabled")
_ROOTS = ("ROCM_PATH", "ROCM_HOME", "HIP_PATH")
_ALIKE = 0.93  # one or two letters in a name of usual length; real siblings differ by more
# SQLite cannot lock reliably on shared file systems. MIOpen recognises some (src/expanduser.cpp).
_RECOGNISED = ("nfs", "lustre", "cifs", "smb", "ceph", "coda", "ocfs2", "afs")
_SHARED = (*_RECOGNISED, "gpfs", "beegfs")
_CACHES = {  # the default under the home folder, on Linux and on Windows
    "MIOPEN_USER_DB_PATH": (".config/miopen", ".miopen/db"),
    "MIOPEN_CUSTOM_CACHE_DIR": (".cache/miopen", ".miopen/cache"),
}


def _stray(site: Site, name: str, value: str) -> str:
    known = lookup(name)
    if name in _ROOTS and value and not os.path.isdir(value):  # noqa: PTH112  Path raises for a long name
        return f"{name} names {value}, which is not a folder."
    if known is None:
        # MIOpen has hundreds of debugging variables that differ by a letter.
        near = (
            []
            if name.startswith("MIOPEN_DEBUG_")
            else get_close_matches(name.upper(), variables(), 1, _ALIKE)
        )
        return f"{name} looks like a misspelling of {near[0]}." if near else ""
    if site.torch and not {site.kind, "cpu"} & set(known.used_by):
        return f"{name} is set, but a torch built for {site.build} does not read it."
    if name.startswith("HSA_OVERRIDE_GFX_VERSION") and site.os == "windows":
        return f"{name} has no effect on Windows."
    return (
        f"{name}={value} is for debugging, and is slow."
        if name in _SLOW and value.lower() not in _OFF
        else ""
    )


def _conflict(environ: Mapping[str, str]) -> str:
    """HIP counts within the GPUs that ROCr has left."""
    inner = "HIP_VISIBLE_DEVICES" if environ.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"
    outer, wanted = environ.get("ROCR_VISIBLE_DEVICES", ""), environ.get(inner, "")
    left = len(outer.strip(",").split(","))
    if outer and any(entry.strip().isdecimal() and int(entry) >= left for entry in wanted.split(",")):
        return (
            f"ROCR_VISIBLE_DEVICES={outer} leaves {left} GPU(s), counted from 0, so {inner}={wanted} misses."
        )
    return ""


def environment(survey: Survey) -> Answer:
    site = survey.site
    given = sorted(site.environ.items())
    illegal = {
        n: f"{why}." for n, value in given if (known := lookup(n)) and (why := known.refusal(n, value))
    }
    stray = {n: why for n, value in given if n not in illegal and (why := _stray(site, n, value))}
    conflict = _conflict(site.environ)
    if not (illegal or stray or conflict):
        listed = [f"{name}={value}" for name, value in given if lookup(name)]
        return Answer(
            "pass", f"Set, and legal: {', '.join(listed)}." if listed else "None of the known ones is set."
        )
    unset = site.action(
        "Correct or unset them, also where your shell sets them.", env=dict.fromkeys(illegal | stray)
    )
    return Answer(
        "fail" if illegal or conflict else "warn",
        " ".join(filter(None, (*illegal.values(), conflict, *stray.values()))),
        survey.known("visible-devices-conflict") if conflict else (),
        (unset,) if illegal or stray else (),
    )


def _unwritable(folder: Path, own: bool) -> str:
    """Why MIOpen could not write there. Trying it would change the environment under test."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path) or path == path.parent)
    if not os.path.isdir(nearest):  # noqa: PTH112  Path raises where it may not look
        return f"{nearest} is not a folder."
    inside = (Path(top, name) for top, folders, files in os.walk(folder) for name in (*folders, *files))
    paths = (nearest, *(inside if own else ()))
    locked = next((path for path in paths if not os.access(path, os.W_OK)), None)
    return f"{locked} is not writable." if locked else ""


def _file_system(folder: Path) -> str:
    real = Path(os.path.realpath(folder))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # The last mount on a folder hides the earlier ones, such as its automounter's.
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def _cache_folders(site: Site) -> dict[Path, bool]:
    """Where MIOpen writes, and whether all that is in there is its own."""
    windows, env = site.os == "windows", site.environ.get
    home = Path(env("USERPROFILE" if windows else "HOME") or Path.home())
    temporary = Path(next(filter(None, map(env, ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))), "/tmp"))
    folders = {}
    for name, default in _CACHES.items():
        folder = Path(env(name) or home / default[windows]).expanduser().absolute()
        left = not (windows or env(name)) and _file_system(folder).startswith(_RECOGNISED)
        folders[temporary if left else folder] = not left
    return folders


def caches(survey: Survey) -> Answer:
    site = survey.site
    if not site.hip:
        return Answer("skip", "Only for a ROCm torch.")
    folders = _cache_folders(site)
    if reasons := list(filter(None, map(_unwritable, folders, folders.values()))):
        return Answer("fail", " ".join(dict.fromkeys(reasons)), survey.known("miopen-db-unwritable"))
    for folder in folders:
        if (kind := _file_system(folder)).startswith(_SHARED):
            summary = f"{folder} is on a shared file system ({kind}), where MIOpen's locks can fail."
            return Answer("warn", summary, survey.known("miopen-db-unwritable", confidence="low"))
    moved = "" if all(folders.values()) else " MIOpen uses the temporary folder in place of a shared home."
    return Answer("pass", f"Writable: {', '.join(map(str, folders))}.{moved}")
