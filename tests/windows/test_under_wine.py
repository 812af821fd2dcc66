"""Windows Python and Windows torch, under Wine. Only an embedded Python, as in ComfyUI, has torch."""

import os
import shutil

import pytest

import rocmlab
from tests.browser.driving import chromium, command, lab, open_notebook
from tests.faults import NATIVE_HANG, before_batch_norm
from tests.indexes import serving
from tests.ops.planting import site_with
from tests.programs import snapshot
from tests.waiting import survivors
from tests.windows.wine import CHECKOUT, EMBEDDED, HOME, PORTABLE, PYTHON, ROOT, clone

pytestmark = pytest.mark.timeout(1200)  # the first to run installs the lab
ROCMLAB = CHECKOUT / ".venv/Scripts/rocmlab.exe"
OVERFLOWS = """
import torch
model = torch.nn.Linear(4, 4, bias=False)
model.weight.data.fill_(128)
print("mean", model.half()(torch.full((2, 4), 128.0).half()).float().div(1024).mean().item())
"""


def test_comfyuis_python_opens_a_lab_that_mends_a_program(windows, installed):
    (windows.home / "entraîné.py").write_text(OVERFLOWS)
    start = windows.command(EMBEDDED, CHECKOUT / "start.py", "--dir", JUPYTER_TOKEN="test")  # `lab` follows
    with chromium() as browser, lab(windows.home, start) as address:
        page = open_notebook(browser, address, "/lab/tree/start_here.ipynb")
        page.set_default_timeout(600_000)
        command(page, "notebook:run-all-cells")
        task = page.locator(".rl-task:visible")
        page.get_by_role("radio", name="torch 2.13.0 CPU", checked=True).wait_for()
        page.get_by_role("tab", name="Investigate my program").click()
        task.get_by_label("Script").fill(f'"{HOME / "entraîné.py"}"')
        task.get_by_role("button", name="Investigate").click()
        answer = task.locator(".rl-answer").inner_text()
        assert "entraîné.py" in answer and "overflows" in answer
        task.get_by_role("button", name="Share").click()
        with page.expect_download() as download:
            task.get_by_role("link", name="Download report").last.click()
        assert "overflows" in download.value.path().read_text(encoding="utf-8")

    (fixed,) = windows.home.glob("lab/*-investigation/fixed.py")
    said = windows.run(EMBEDDED, "-B", HOME / fixed.relative_to(windows.home))
    assert "mean 64.0" in said

    cloned = windows.path(CHECKOUT / "start.py").stat().st_mtime
    assert [path for path in (installed / "python_embeded").rglob("*") if path.stat().st_mtime > cloned] == []


def test_an_ordinary_python_makes_a_venv_in_which_rocmlab_imports(windows):
    """Its .pth file names the folder. The dependencies are borrowed, to save their installation."""
    folder = HOME / "Téléchargés"
    clone(windows.path(folder))
    borrowed = {"PYTHONPATH": CHECKOUT / ".venv/Lib/site-packages"}
    assert "Open JupyterLab" in windows.run(PYTHON, folder / "start.py", "--python=x", "--help", **borrowed)
    asks = "import rocmlab; print(ascii(rocmlab.__file__))"
    found = windows.run(folder / ".venv/Scripts/python.exe", "-c", asks)
    assert found.strip() == ascii(str(folder / "rocmlab/__init__.py"))


def test_a_crash_and_a_hang_are_results(windows):
    fault = f"""
        import faulthandler
        if x.shape[0] == 3:
            os.write(2, "José\\n".encode("cp1252") + "Michał\\n".encode())
            faulthandler._read_null()
        if x.shape[0] == 5:
            {NATIVE_HANG}
    """
    site_with(before_batch_norm(fault), windows.path(PORTABLE / "ComfyUI"))
    run = (ROCMLAB, "run", "batchnorm", "--no-timing", "--python", PORTABLE)
    # Apart, so that the hang's time limit cannot hit a healthy case.
    windows.run(*run, "--shape=3x4x4x4,2x4x4x4", "--timeout=600", "--out=crash.jsonl", status=1)
    windows.run(*run, "--shape=5x4x4x4", "--timeout=10", "--out=hang.jsonl", status=1)
    crash, healthy, hang = (
        result
        for name in ("crash", "hang")
        for result in rocmlab.load(windows.home / f"{name}.jsonl").results
    )
    assert (crash.verdict, healthy.verdict, hang.verdict) == ("crash", "pass", "timeout")
    assert "access violation" in crash.message and "José\nMichał\n" in crash.log
    assert survivors(windows.pythons()) == []


def test_a_notebook_runs_and_is_exported(windows):
    settings = {"dtype": "float32", "values": "normal", "timing": "false"}
    parameters = (word for setting in settings.items() for word in ("-p", *setting))
    windows.run(ROCMLAB, "notebook", "eig", *parameters, "--python", EMBEDDED, "--html", "résumé.html")
    page = (windows.home / "résumé.html").read_text(encoding="utf-8")
    assert '<div class="rl-banner' in page and "2.13.0" in page and "Windows" in page


def test_without_pip_one_command_is_given(windows):
    shutil.copy(ROOT / "start.py", windows.home)
    (windows.path(PORTABLE) / "ComfyUI/pip.py").write_text("raise SystemExit('No module named pip')")
    said = windows.run(EMBEDDED, "start.py", status=1)
    install, start = said.strip().splitlines()[-1].split(" & ")
    assert install.startswith("winget install") and "--scope user" in install
    assert start.endswith('python_embeded\\python.exe"') and 'start.py" --python "' in start


# It resumes, keeps its last two checkpoints, and overflows float16 in each step.
ROTATES = """
import glob, os, shutil, sys, torch
steps = sorted(int(name.rpartition("-")[2]) for name in glob.glob("modèle/step-*"))
weight = torch.load(f"modèle/step-{steps[-1]}/weights.pt")
layer = torch.nn.Linear(4, 4, bias=False)
layer.weight.data.fill_(128)
for step in range(steps[-1] + 1, int(sys.argv[1]) + 1):
    weight = weight + layer.half()(torch.full((4,), 128.0).half()).float().detach() / 65536
    os.mkdir(f"modèle/step-{step}")
    torch.save(weight, f"modèle/step-{step}/weights.pt")
    shutil.rmtree(f"modèle/step-{step - 2}")
    print(step, file=open("modèle/log.txt", "a"))
print("weight", weight.mean().item())
"""
FIRST_STEPS = """
import os, torch
for step in (1, 2):
    os.makedirs(f"modèle/step-{step}")
    torch.save(torch.full((4,), float(step)), f"modèle/step-{step}/weights.pt")
open("modèle/log.txt", "w").write("1\\n2\\n")
"""


def test_a_trainer_that_rotates_its_checkpoints_keeps_them_and_is_mended(windows):
    for name, source in (("first.py", FIRST_STEPS), ("train.py", ROTATES)):
        (windows.home / name).write_text(source, encoding="utf-8")
    windows.run(EMBEDDED, "-B", "first.py")
    for path in (windows.home / "modèle").rglob("*"):
        # Windows counts time in steps of 100 ns. The disk under Wine has finer ones, which it cannot see.
        os.utime(path, ns=(path.stat().st_mtime_ns // 100 * 100,) * 2)
    before = snapshot(windows.home / "modèle")
    said = windows.run(
        ROCMLAB, "investigate", "train.py", "--python", EMBEDDED, "--out=out", "--", 5, status=1
    )
    assert "and no serious fault was left" in " ".join(said.split()) and "Not proven" not in said, said
    assert snapshot(windows.home / "modèle") == before
    assert (windows.home / "out/last-run/modèle/step-5/weights.pt").exists()
    assert "weight 5.0" in windows.run(EMBEDDED, "-B", "out/fixed.py", 5)


def test_a_stop_is_an_interrupt_first(windows):
    source = "import time\ntry:\n    print('ready')\n    while True: time.sleep(0.1)\n"
    source += "finally:\n    open('last.pt', 'w').write('whole')"
    (windows.home / "saves.py").write_text(source)
    (windows.home / "last.pt").write_text("mine")
    windows.run(ROCMLAB, "run", "saves.py", "--python", EMBEDDED, "--fail-pattern=ready", status=1)
    assert (windows.home / "last.pt").read_text() == "mine"
    (kept,) = windows.path("C:/users").glob("*/AppData/Local/rocmlab/last-run/*/last.pt")
    assert kept.read_text() == "whole"


IMPORTS_IN_A_CHILD = """
import multiprocessing, lib
def show():
    print(lib.word, flush=True)
if __name__ == "__main__":
    show()
    multiprocessing.Process(target=show).start()
"""


def test_a_side_environment_mends_a_program_under_the_embedded_python(windows, installed, tmp_path):
    """The version that works brings a package that comes as source, as AMD's `rocm` does."""
    (windows.home / "générer.py").write_text(IMPORTS_IN_A_CHILD, encoding="utf-8")
    with serving(tmp_path / "index") as index:
        index.add_source("rocm", "7")
        index.add("lib", "2", "Requires-Dist: rocm", files={"lib.py": "word = 'mended'"})
        words = ("générer.py", "--python", EMBEDDED, "--build", "lib==2", "--index-url", index.url)
        said = windows.run(ROCMLAB, "investigate", *words, "--out=out", status=1)
    assert "The fix is proven" in " ".join(said.split()) and "-s -m pip install" in said, said
    assert windows.run(EMBEDDED, "-B", "out/fixed.py").split() == ["mended", "mended"]
    assert "Removed 1 side environment" in windows.run(ROCMLAB, "environments", "--remove=all")
    cloned = windows.path(CHECKOUT / "start.py").stat().st_mtime
    assert [path for path in (installed / "python_embeded").rglob("*") if path.stat().st_mtime > cloned] == []


# As ComfyUI-Manager does, it restarts itself once, if it is asked to.
RESTARTS = """
import os, sys
assert sys.flags.no_user_site and os.path.samefile(os.environ["HOME_OF_IT"], ".")
if sys.argv[-1] == "--restart":
    os.execv(sys.executable, [f'"{sys.executable}"', f'"{sys.argv[0]}"', *sys.argv[1:-1]])
print(sys.argv[1:], os.environ["MIOPEN_FIND_MODE"])
"""
RUN_AMD_GPU = r"""@echo off
rem Größe
set "HOME_OF_IT=%~dp0"
set MIOPEN_FIND_MODE=2
echo updated> updated.txt
.\python_embeded\python.exe -s ComfyUI\main.py --windows-standalone-build %*
pause
"""


def test_a_bat_file_gets_a_copy_that_cmd_runs_and_that_survives_a_restart(windows):
    portable = windows.path(PORTABLE)
    (portable / "ComfyUI/main.py").write_text(RESTARTS + OVERFLOWS)
    (portable / "run_amd_gpu.bat").write_text(RUN_AMD_GPU, encoding="cp850", newline="\r\n")
    said = windows.run(ROCMLAB, "investigate", PORTABLE / "run_amd_gpu.bat", "--out=my answer", status=1)
    assert "Double-click fixed.bat" in " ".join(said.split()) and "Not proven" not in said, said
    assert not (portable / "updated.txt").exists()
    said = windows.run("cmd", "/c", r"my answer\fixed.bat", "--restart", PYTHONDONTWRITEBYTECODE="1")
    assert "['--windows-standalone-build'] 2" in said and "mean 64.0" in said, said
    assert (portable / "updated.txt").exists()


def test_a_failure_after_a_restart_is_the_programs(windows):
    restart = "os.execv(sys.executable, [f'\"{sys.executable}\"', f'\"{sys.argv[0]}\"', *sys.argv[1:], 'x'])"
    (windows.home / "again.py").write_text(f"import os, sys\nif len(sys.argv) < 3: {restart}\nint('late')")
    said = windows.run(ROCMLAB, "run", "again.py", "--python", EMBEDDED, status=1)
    assert "ValueError" in said and "late" in said, said
    assert survivors(windows.pythons()) == []
