"""The rules that keep the package easy to find one's way in. pyproject.toml has the order of its rooms."""

import ast
import re
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import rocmlab
from rocmlab.ops import operators

pytestmark = pytest.mark.quick
PACKAGE = Path(rocmlab.__file__).parent
EXEMPT = ("ops/", "studies/")
EXEMPT += ("checkup/toolchain/hiprtc",)  # that probe is a study too, of one of MIOpen's kernels
EXEMPT += ("model/details.py",)  # it lists the keys of a stored format
# These stand for any call and any program, and are ordinary words too.
GENERIC = {"aten", "script"}
SPELLINGS = (
    r"(batch|layer|group|rms) ?norm(alization)?(\dd)?",
    r"bnorm",
    r"conv(olution)?s?( transpose)?(\dd)?",
    r"eigen(value|vector)s?",
    r"(add|badd)?bmm|addmm|gemm",
    r"sdpa",
)
NAMES = [re.escape(name.replace("_", " ")) for name in operators() if name not in GENERIC]
NAMED = re.compile(rf"\b({'|'.join((*NAMES, *SPELLINGS))})\b")


def words(text):
    """snake_case and CamelCase, as lower-case words."""
    return re.sub(r"[_\-\s]+|(?<=[a-z])(?=[A-Z])", " ", text).lower()


def texts(node):
    """A node's own identifiers or string."""
    for _, value in ast.iter_fields(node):
        yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))


def named(source):
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {n.value for n in nodes if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)}
    each = ((node, text) for node in nodes if node not in docstrings for text in texts(node))
    return sorted({(node.lineno, found[0]) for node, text in each if (found := NAMED.search(words(text)))})


@pytest.mark.parametrize(
    "source",
    [
        "if case.op == 'conv': pass",
        "torch.nn.functional.batch_norm(x)",
        "class BatchNorm2d: pass",
        "from rocmlab.ops.eig import spectra",
        "def f(conv_transpose2d): pass",
        "note = f'{count} convolutions'",
    ],
)
def test_a_name_is_found_wherever_it_stands(source):
    assert named(source)


def test_prose_and_other_words_are_not_names():
    assert named('"""A convolution."""\nweight = convert(eight)  # as batch norm does') == []


def test_no_operator_is_named_outside_ops_and_the_studies():
    """ops/ holds all that is known of an operator. Comments and docstrings may name one."""
    files = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
    outside = {name: path for name, path in files.items() if not name.startswith(EXEMPT)}
    found = [
        f"{name}:{line}: {word}" for name, path in outside.items() for line, word in named(path.read_bytes())
    ]
    assert not found, "\n".join(found)


@cache
def modules():
    """Return every node of each module's source, by the module's dotted name."""
    nodes = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        nodes[name] = list(ast.walk(ast.parse(path.read_bytes())))
    return nodes


def imports_of(module):
    """Yield the package's modules that this one imports, also in a function or only for its types."""
    for node in modules()[module]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules())
        elif isinstance(node, ast.ImportFrom) and node.module in modules():
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules() else node.module


def test_no_files_import_each_other_in_a_circle():
    TopologicalSorter({module: set(imports_of(module)) for module in modules()}).prepare()


def test_no_folders_import_each_other_in_a_circle():
    """Seen from a folder, each of its subfolders is one thing."""
    needs = defaultdict(set)
    for module in modules():
        for imported in imports_of(module):
            ours, theirs = module.split("."), imported.split(".")
            fork = next((n for n, pair in enumerate(zip(ours, theirs), 1) if pair[0] != pair[1]), None)
            if fork:
                needs[".".join(ours[:fork])].add(".".join(theirs[:fork]))
    TopologicalSorter(needs).prepare()


def test_no_class_name_is_used_twice():
    homes = defaultdict(list)
    for module, nodes in modules().items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: places for name, places in homes.items() if len(places) > 1} == {}


def test_every_module_and_every_public_class_says_what_it_is():
    undocumented = [
        f"{module} {getattr(node, 'name', '')}"
        for module, nodes in modules().items()
        for node in nodes
        if isinstance(node, ast.Module) or (isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
        if not ast.get_docstring(node)
    ]
    assert undocumented == []


def test_no_room_has_the_name_of_a_public_function():
    """Importing the room would replace the function."""
    assert {path.stem for path in PACKAGE.iterdir()} & set(rocmlab.__all__) == set()
