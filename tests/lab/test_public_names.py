"""The package's own names load on first use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import rocmlab

pytestmark = pytest.mark.quick


def test_type_checkers_see_the_names_that_programs_get():
    tree = ast.parse(Path(rocmlab.__file__).read_bytes())
    imports = next(node.body for node in tree.body if isinstance(node, ast.If))  # under TYPE_CHECKING
    typed = {alias.asname: node.module.removeprefix("rocmlab.") for node in imports for alias in node.names}
    assert typed == rocmlab._HOMES
    assert dir(rocmlab) == rocmlab.__all__ == sorted(typed)


def test_diagnosing_a_log_imports_no_widgets():
    source = "import rocmlab, sys; rocmlab.diagnose('HIP out of memory'); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"ipywidgets", "anywidget", "IPython"} & set(imported)
