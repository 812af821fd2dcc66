"""pyproject.toml against what the code imports. `.ci/minimums` tries the lowest versions themselves."""

import ast
import json
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
NEEDED = {canonicalize_name(needed.name): needed for needed in map(Requirement, PROJECT["dependencies"])}
# torch and ray are extras. Triton, and the numpy that its interpreter needs, are the program's own.
NOT_NEEDED = {"rocmlab", "tomllib", "torch", "ray", "triton", "numpy", *sys.stdlib_module_names}


def sources():
    yield from (path.read_text(encoding="utf-8") for path in (ROOT / "rocmlab").rglob("*.py"))
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        code = (cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code")
        lines = (line.strip() for cell in code for line in "".join(cell["source"]).splitlines())
        yield from (line for line in lines if line.startswith(("import ", "from ")))


def imported():
    for node in (node for source in sources() for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    providers = packages_distributions()
    modules = {module: providers.get(module, [module]) for module in set(imported()) - NOT_NEEDED}
    declared = {module for module, names in modules.items() if NEEDED.keys() & map(canonicalize_name, names)}
    assert modules.keys() - declared == set()


def test_every_dependency_has_a_minimum():
    assert [name for name, need in NEEDED.items() if all(s.operator != ">=" for s in need.specifier)] == []


def test_no_pandas_that_was_built_before_numpy_2_is_allowed():
    """Those do not exclude numpy 2, and cannot be imported beside it."""
    assert not list(NEEDED["pandas"].specifier.filter(["2.1.0", "2.1.1", "2.2.1"]))


def test_conda_takes_the_same_list():
    assert "--editable ." in (ROOT / "environment.yml").read_text(encoding="utf-8")
