"""Finding the applications on a machine, and the command that starts each as its user does."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

import rocmlab
from rocmlab.investigation import applications as finding
from rocmlab.knowledge.variables import env_grid
from tests.cli.in_process import run_main
from tests.pythons import ROCM, application, comfyui_portable, environment

pytestmark = pytest.mark.quick

FLAGS = ("base-directory", "user-directory", "input-directory", "output-directory", "front-end-root", "port")
FLAGS += ("extra-model-paths-config", "log-stdout", "listen", "lowvram")


@pytest.fixture
def home(empty_home, monkeypatch):
    monkeypatch.delattr(subprocess.Popen, "_execute_child")  # nothing may be started
    return empty_home


def found_in(home):
    return [found for found in rocmlab.applications().applications if found.folder.is_relative_to(home)]


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding=encoding)
    return path


def comfyui_with_flags(folder):
    write(application(folder) / "comfy/cli_args.py", "".join(f'add_argument("--{flag}")\n' for flag in FLAGS))
    return folder


def test_the_portable_has_an_entry_for_each_start_script_with_amds_first(home, monkeypatch):
    monkeypatch.setattr(finding, "START_SCRIPT_SUFFIXES", (".bat",))
    folder = home / "Downloads/AI/ComfyUI_portable_amd/ComfyUI_windows_portable"
    python = comfyui_portable(folder)
    for name in ("a copy of mine.bat", "run_cpu.bat", "run_amd_gpu.bat"):
        write(folder / name, "rem größer\r\npython -s ComfyUI\\main.py\r\n", "cp1252")
    write(folder / "update.bat", "git pull")

    *start_scripts, script = found_in(home)
    assert [it.started_by for it in start_scripts] == ["run_amd_gpu.bat", "run_cpu.bat", "a copy of mine.bat"]
    assert {(it.python, it.cwd, it.installation.build) for it in start_scripts} == {(None, None, "ROCm 7.2")}
    assert (script.program, script.python) == (folder / "ComfyUI/main.py", python)


@pytest.mark.parametrize(
    ("place", "name", "title"),
    [
        ("pictures", "comfyui", "ComfyUI"),
        ("git/stable-diffusion-webui", "a1111", "web UI"),
        ("Documents/AI/automatic", "sdnext", "SD.Next"),
    ],
)
def test_a_checkout_is_known_by_its_files_and_listed_once(place, name, title, home):
    python = environment(application(home / place, name) / "venv", ROCM)
    environment(home / place / ".venv")
    (home / "ComfyUI notes").mkdir()
    (found,) = found_in(home)
    assert title in found.title and (found.python, found.cwd) == (python, home / place)


def test_an_environment_beside_it_is_its_own_only_in_a_folder_that_is_named_after_it(home):
    for parent in ("comfy", "work"):
        application(home / parent / "ComfyUI")
    python, _ = (environment(home / parent / "venv", ROCM) for parent in ("comfy", "work"))
    assert [found.python for found in found_in(home)] == [python, None]


def test_the_old_desktop_is_started_from_its_resources_with_the_users_settings(home):
    code = comfyui_with_flags(home / "AppData/Local/Programs/ComfyUI/resources/ComfyUI")
    base = home / "Documents/ComfyUI"
    python = environment(base / ".venv", ROCM)
    write(home / "AppData/ComfyUI/config.json", {"basePath": str(base)}, "utf-8-sig")
    models = write(home / "AppData/ComfyUI/extra_models_config.yaml", "")
    write(base / "user/default/comfy.settings.json", {"Comfy.Server.LaunchArgs": {"lowvram": "", "port": 81}})

    (found,) = found_in(home)
    assert (found.started_by, found.program, found.python) == ("ComfyUI Desktop", code / "main.py", python)
    assert found.args == (
        *("--base-directory", str(base), "--user-directory", str(base / "user")),
        *("--extra-model-paths-config", str(models), "--log-stdout"),
        *("--listen", "127.0.0.1", "--port", "81", "--lowvram"),
    )


def test_the_new_desktop_gives_its_arguments_and_its_models(home):
    python = environment(comfyui_with_flags(home / "new app/ComfyUI") / ".venv", ROCM)
    entry = {"id": "one", "installPath": str(home / "new app"), "launchArgs": '--lowvram --x "a b"'}
    write(home / "AppData/Comfy Desktop/installations.json", [{"name": "Cloud"}, 3, entry])
    write(home / "AppData/Comfy Desktop/settings.json", {"inputDir": str(home / "lab")})
    models = write(home / "AppData/Comfy Desktop/instance-model-paths/one.yaml", "models:")

    (found,) = found_in(home)
    assert (found.python, found.cwd) == (python, home / "new app")
    assert found.args == (
        *("--extra-model-paths-config", str(models), "--input-directory", str(home / "lab")),
        *("--lowvram", "--x", "a b"),
    )


@pytest.mark.parametrize("library", ["AppData/StabilityMatrix", "Desktop/StabilityMatrix-win-x64/Data"])
def test_stability_matrix_gives_its_options_and_variables_but_no_secret(library, home, capsys):
    folder = application(home / library / "Packages/my $(ComfyUI)")
    python = environment(folder / "venv", ROCM)
    options = [
        ("--lowvram", True),
        ("--cpu", False),
        ("--port", 0),
        ("--x", "a b"),
        ("--y", ""),
        ("", "-z 1"),
    ]
    package = {
        "LibraryPath": f"Packages\\{folder.name}",
        "LaunchArgs": [{"Name": name, "OptionValue": value} for name, value in options],
    }
    variables = [
        ("MINE", "a,b", True),
        ("OFF", "1", False),
        ("HF_TOKEN", "hunter2hunter2", True),
        ("a b", "", True),
    ]
    pairs = [dict(zip(("Key", "Value", "IsEnabled"), variable)) for variable in variables]
    write(
        home / library / "settings.json",
        {"InstalledPackages": [package], "UserEnvironmentVariablesList": pairs},
    )

    (found,) = found_in(home)
    assert (found.args, found.env) == (("--lowvram", "--port", "0", "--x", "a b", "-z", "1"), {"MINE": "a,b"})
    words = shlex.split(found.command)
    given = [str(folder / "main.py"), "--python", python, "--cwd", str(folder), "--env", r"MINE=a\,b", "--"]
    assert words[words.index("investigate") + 1 :] == [*given, *found.args]
    assert env_grid(given[-2]) == {"MINE": ["a,b"]}
    assert found.command in repr(rocmlab.applications())


@pytest.mark.parametrize(
    "content", ["", "{", "[1, null]", '{"basePath": 3, "LibraryPath": "\\u0000"}', "[" * 5000]
)
def test_damaged_settings_hide_no_other_application(content, home):
    for file in ("ComfyUI/config.json", "Comfy Desktop/installations.json", "StabilityMatrix/library.json"):
        write(home / "AppData" / file, content)
    application(home / "ComfyUI")
    assert [(found.program, found.python) for found in found_in(home)] == [(home / "ComfyUI/main.py", None)]


def test_the_command_lists_them_as_json(home, monkeypatch, capsys):
    application(home / "ComfyUI")
    listed = json.loads(run_main(monkeypatch, capsys, "applications", "--json").stdout)["applications"]
    (entry,) = (entry for entry in listed if Path(entry["folder"]).is_relative_to(home))
    assert entry["title"] == "ComfyUI" and f"investigate {entry['program']}" in entry["command"]
