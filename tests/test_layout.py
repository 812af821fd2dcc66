"""ops/ holds all that is known of an operator, so no other code names one. Comments and docstrings may."""

import ast
import re
from pathlib import Path

import pytest

import rocmlab
from rocmlab.ops import operators

PACKAGE = Path(rocmlab.__file__).parent
EXEMPT = ("ops/", "studies/", "api/studies.py", "cli/studies.py")
EXEMPT += ("doctor/toolchain/hiprtc",)  # that probe is a study too, of one of MIOpen's kernels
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
        yield from (one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str))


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
    files = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
    outside = {name: path for name, path in files.items() if not name.startswith(EXEMPT)}
    found = [
        f"{name}:{line}: {word}" for name, path in outside.items() for line, word in named(path.read_bytes())
    ]
    assert not found, "\n".join(found)
