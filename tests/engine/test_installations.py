import json
import os
import sys
from pathlib import Path

import pytest

import start
from rocmlab.engine.installations import describe_installation, find_installations
from rocmlab.engine.interpreter import LAB_VARIABLE, find_python, remember_python
from rocmlab.model.errors import LabError
from tests.pythons import CUDA, ROCM, comfyui_portable, environment

pytestmark = pytest.mark.quick


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def test_each_usual_place_is_found_once_and_labelled_from_its_files(empty_home, monkeypatch):
    home = empty_home
    expected = {
        comfyui_portable(home / "Downloads/ComfyUI_amd/ComfyUI_windows_portable"): ("ComfyUI", "ROCm 7.2"),
        environment(home / "AI/ComfyUI-Zluda/venv", CUDA): ("ComfyUI", "CUDA 12.4"),
        environment(home / "old app/.venv", ROCM): ("ComfyUI Desktop", "ROCm 7.2"),
        environment(home / "new app/ComfyUI/.venv", ROCM): ("ComfyUI Desktop", "ROCm 7.2"),
        environment(home / "miniforge3/envs/sd", "__version__ = '2.9.1'\nhip = None"): ("conda sd", "CPU"),
        environment(home / "elsewhere/bare"): ("conda bare", ""),
        environment(home / "miniforge3/envs/now", CUDA): ("active environment", "CUDA 12.4"),
    }
    monkeypatch.setenv("CONDA_PREFIX", str(home / "miniforge3/envs/now"))
    write(home / ".conda/environments.txt", f"{home / 'elsewhere/bare'}\n\n{home / 'deleted'}\n\0\n")
    write(home / "AppData/ComfyUI/config.json", json.dumps({"basePath": str(home / "old app")}))
    listed = [{"name": "Cloud"}, 3, {"installPath": str(home / "new app")}]
    write(home / "AppData/Comfy Desktop/installations.json", json.dumps(listed))

    own, *others = find_installations()
    assert (own.python, bool(own.torch)) == (sys.executable, True)
    found = [
        (installation.python, (installation.origin, installation.build))
        for installation in others
        if Path(installation.python).is_relative_to(home)
    ]
    assert sorted(found) == sorted(expected.items())


def test_a_torch_that_is_borrowed_from_another_folder_is_found(tmp_path):
    base, borrower = environment(tmp_path / "base", ROCM), environment(tmp_path / "venv")
    assert describe_installation(borrower, "").torch == ""
    settings = f"home = {Path(base).parent}\ninclude-system-site-packages = true\n"
    write(tmp_path / "venv/pyvenv.cfg", settings)
    assert describe_installation(borrower, "").torch == "2.9.1"


@pytest.mark.parametrize("typed", ["{}", ' "{}" ', "& '{}'", "{}/ComfyUI", "{}/python_embeded"])
def test_a_comfyui_folder_stands_for_its_python(typed, tmp_path):
    python = comfyui_portable(tmp_path / "my ComfyUI")
    assert find_python(typed.format(tmp_path / "my ComfyUI")) == python


@pytest.mark.parametrize("typed", ["a\0b", "x" * 5000, "."])
def test_anything_else_is_refused(typed, empty_home):
    with pytest.raises(LabError, match="there is no Python at"):
        find_python(typed)


def test_a_remembered_python_holds_until_it_is_gone(empty_home, monkeypatch):
    home = empty_home
    python = environment(home / "mine")
    remember_python(home / "lab", python)
    assert find_python(None) == sys.executable  # a terminal is not the lab
    monkeypatch.setenv(LAB_VARIABLE, str(home / "lab"))
    assert find_python(None) == python
    assert start.lab_remembers(["--port", "1", "--dir", os.curdir])
    Path(python).unlink()
    assert not start.lab_remembers(["--dir", os.curdir])
    with pytest.raises(LabError, match="is gone; choose another in start_here"):
        find_python(None)
