"""The copies of applications that another program installs and starts, as its own settings describe them.

That is ComfyUI Desktop, old and new, and Stability Matrix. None has a start script, so the command is put
together here as their sources do it:

    Comfy-Org/desktop:        src/main-process/comfyServer.ts, comfyDesktopApp.ts
    Comfy-Org/Comfy-Desktop:  src/main/sources/standalone/index.ts, src/main/lib/ipc/sessionActions/launch.ts
    LykosAI/StabilityMatrix:  StabilityMatrix.Core/Models/LaunchOption.cs, InstalledPackage.cs, Settings/
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rocmlab.engine.looking_around import json_of, subfolders, text_of

T = TypeVar("T")

_DESKTOP, _STABILITY_MATRIX = "ComfyUI Desktop", "Stability Matrix"
_OLD_DESKTOP_FOLDERS = ("ComfyUI", "@comfyorgcomfyui-electron")  # its installer has used both
_OLD_DESKTOP_DEFAULTS = {"listen": "127.0.0.1", "port": "8000", "enable-manager": ""}


@dataclass(frozen=True)
class ManagedCopy:
    """An application's folder, and how its `manager` starts it."""

    manager: str
    folder: Path
    python_home: Path  # the folder that holds its environment
    cwd: Path
    arguments: str = ""  # as on a command line
    env: Mapping[str, str] = field(default_factory=dict)
    script: str = ""  # within the folder, if it is not the application's usual one


def _value(settings: Any, name: str, kind: type[T]) -> T:
    """Return a value of a JSON object, or an empty one if it has none of that kind."""
    value = settings.get(name) if isinstance(settings, dict) else None
    return value if isinstance(value, kind) else kind()


def _settings_home() -> Path:
    return Path(os.environ.get("APPDATA") or os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _comfyui_arguments(folder: Path, flags: Mapping[str, object]) -> str:
    """Return flags as a command line, without those that this ComfyUI lacks, or that name a missing path."""
    declared, words = text_of(folder / "comfy/cli_args.py"), []
    for name, value in flags.items():
        if f'"--{name}"' in declared and not (isinstance(value, Path) and not os.path.exists(value)):  # noqa: PTH110
            words += [f"--{name}", *([str(value)] if value != "" else [])]
    return shlex.join(words)


def _data_flags(base: Path) -> dict[str, object]:
    """Return the flags with which ComfyUI keeps the user's data in `base`, away from its own code."""
    database = f"sqlite:///{(base / 'user/comfyui.db').as_posix()}"
    return {"base-directory": base, "user-directory": base / "user", "database-url": database}


def _old_desktop() -> Iterator[ManagedCopy]:
    """Yield the ComfyUI in the app's resources. Its Python and its data are in a folder of the user's."""
    settings = _settings_home() / "ComfyUI"
    if not (base_path := _value(json_of(settings / "config.json"), "basePath", str)):
        return
    base, programs = Path(base_path), Path(os.environ.get("LOCALAPPDATA") or Path.home(), "Programs")
    folders = [programs / name / "resources/ComfyUI" for name in _OLD_DESKTOP_FOLDERS]
    folder = next((folder for folder in folders if subfolders(folder)), folders[0])
    flags = {
        **_data_flags(base),
        "input-directory": base / "input",
        "output-directory": base / "output",
        "front-end-root": folder / "web_custom_versions/desktop_app",
        "extra-model-paths-config": settings / "extra_models_config.yaml",
        "log-stdout": "",
        **_OLD_DESKTOP_DEFAULTS,
        **_value(json_of(base / "user/default/comfy.settings.json"), "Comfy.Server.LaunchArgs", dict),
    }
    arguments = _comfyui_arguments(folder, flags)
    yield ManagedCopy(_DESKTOP, folder, base, base, arguments, {"PYTHONIOENCODING": "utf8"})


def _new_desktop() -> Iterator[ManagedCopy]:
    """Yield each ComfyUI that the new app lists. One that it has adopted keeps the old app's data."""
    settings = _settings_home() / "Comfy Desktop"
    listed, shared = json_of(settings / "installations.json"), json_of(settings / "settings.json")
    for entry in listed if isinstance(listed, list) else ():
        if not (install_path := _value(entry, "installPath", str)):
            continue
        home, adopted = Path(install_path), _value(entry, "adoptedBaseDir", str)
        folder = home / "ComfyUI" if subfolders(home / "ComfyUI") else home
        flags = _data_flags(Path(adopted)) if adopted else {}
        models = settings / "instance-model-paths" / f"{_value(entry, 'id', str)}.yaml"
        flags["extra-model-paths-config"] = (
            models if text_of(models) else settings / "shared_model_paths.yaml"
        )
        for kind in ("input", "output"):
            owner = entry if entry.get(f"useShared{kind.title()}") is False else shared
            if path := _value(owner, f"{kind}Dir", str):
                flags[f"{kind}-directory"] = Path(path)
        arguments = f"{_comfyui_arguments(folder, flags)} {_value(entry, 'launchArgs', str)}".strip()
        yield ManagedCopy(_DESKTOP, folder, Path(adopted or home), home, arguments)


def _launch_option(option: Any) -> str:
    """Return one of Stability Matrix's launch options as it stands on the command line, or nothing."""
    name = _value(option, "Name", str)
    value = option.get("OptionValue") if isinstance(option, dict) else None
    if isinstance(value, bool) or value in (None, ""):
        return name if value else ""
    return f"{name} {shlex.quote(str(value))}" if name else str(value)  # the nameless one is free text


def _stability_matrix_variables(settings: Any) -> dict[str, str]:
    """Return the variables that the user has set for every package. The list has replaced the mapping."""
    if listed := _value(settings, "UserEnvironmentVariablesList", list):
        enabled = (pair for pair in listed if _value(pair, "Key", str) and pair.get("IsEnabled", True))
        return {pair["Key"]: _value(pair, "Value", str) for pair in enabled}
    return {name: str(value) for name, value in _value(settings, "EnvironmentVariables", dict).items()}


def stability_matrix_copies(library: Path) -> Iterator[ManagedCopy]:
    """Yield the packages in a library of Stability Matrix. A portable one has its library beside itself."""
    settings = json_of(library / "settings.json")
    env, packages = _stability_matrix_variables(settings), _value(settings, "InstalledPackages", list)
    described = {Path(_value(entry, "LibraryPath", str).replace("\\", "/")).name: entry for entry in packages}
    for folder in subfolders(library / "Packages"):
        entry = described.get(folder.name)
        arguments = " ".join(filter(None, map(_launch_option, _value(entry, "LaunchArgs", list))))
        script = _value(entry, "LaunchCommand", str)
        yield ManagedCopy(_STABILITY_MATRIX, folder, folder, folder, arguments, env, script)


def managed_copies() -> Iterator[ManagedCopy]:
    """Yield the copies that the managers' settings name. Their folders may be gone since."""
    yield from _new_desktop()
    yield from _old_desktop()
    settings = _settings_home() / "StabilityMatrix"
    library = _value(json_of(settings / "library.json"), "LibraryPath", str)
    yield from stability_matrix_copies(Path(library or settings))
