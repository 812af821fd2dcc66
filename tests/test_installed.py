"""The package as users get it, outside the checkout. Only its dependencies are borrowed from this Python."""

import os
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from pathlib import Path

from tests.browser.driving import lab
from tests.probes import has_fault

ROOT = Path(__file__).parents[1]


def output(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def test_the_lab_opens_and_a_notebook_runs(pool, tmp_path, monkeypatch):
    """In a clone, the wheel is built from what is committed, so a file that was never added is missed."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    origin = f"git+{ROOT.as_uri()}" if (ROOT / ".git").exists() else ROOT
    output(*pip, "wheel", "--no-deps", "--no-build-isolation", origin, cwd=tmp_path)
    venv.create(tmp_path / "an env")
    scripts = tmp_path / "an env" / ("Scripts" if os.name == "nt" else "bin")
    python = scripts / ("python.exe" if os.name == "nt" else "python")
    output(*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"), cwd=tmp_path)
    site = Path(output(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=tmp_path))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share", "jupyter")))
    monkeypatch.setenv("JUPYTERLAB_DIR", str(Path(sys.prefix, "share", "jupyter", "lab")))

    where = output(python, "-c", "from rocmlab.model.resources import DATA; print(DATA)", cwd=tmp_path)
    assert Path(where) == site / "rocmlab" / "data"
    output(
        scripts / "rocmlab", "notebook", "eig", "-p", "timing", "false", "--html", "eig.html", cwd=tmp_path
    )
    page = (tmp_path / "eig.html").read_text(encoding="utf-8")
    assert ("crashed" if has_fault(pool, "cpu-eigvals-nan-crash") else '<div class="rl-banner') in page
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with lab(tmp_path, [scripts / "rocmlab"]) as address:
        for path, holds in ("lab", b"JupyterLab"), ("api/contents/start_here.ipynb", b"rocmlab.start"):
            assert holds in direct.open(f"{address}/{path}?token=test").read()
