"""start.py under a Python before 3.10. It is one for Linux, with the uv and pip that .ci/windows keeps."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

from tests.windows.wine import ROOT


def test_python_3_6_can_read_it():
    tree = ast.parse((ROOT / "start.py").read_bytes(), feature_version=(3, 6))
    assert "__future__" not in [node.module for node in tree.body if isinstance(node, ast.ImportFrom)]


def test_a_newer_python_is_found_for_the_lab(installed, torch23, tmp_path):
    shutil.copy(ROOT / "start.py", tmp_path)
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": (installed / "wheels").as_uri(), "PIP_COMPILE": "0"}
    env |= {"HOME": str(tmp_path), "PATH": str(Path(sys.base_prefix, "bin")), "UV_PYTHON_DOWNLOADS": "never"}
    subprocess.run([torch23, "-c", "import start; start.make_venv()"], cwd=tmp_path, env=env, check=True)
    asks = [tmp_path / ".venv/bin/python", "-c", "import pip, sys; print(sys.version, end='')"]
    assert subprocess.check_output(asks, text=True) == sys.version
