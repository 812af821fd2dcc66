"""What users read is in plain words, and its advice fits the place where they read it."""

import ast
import inspect
import json
import re
import sys
from pathlib import Path

import pytest
import typer

import rocmlab
from rocmlab.cli.main import build
from rocmlab.model.resources import DATA, NOTEBOOKS
from rocmlab.model.words import spell_command, spell_option

pytestmark = pytest.mark.quick
PACKAGE = Path(rocmlab.__file__).parent
# In a sentence: the same words may name an argument, a key or a CSS class.
JARGON = re.compile(
    r"\b(in flight|vendor(.s)? librar(y|ies)|when values is)\b"
    r"|(?<![\w.`'\"-])(vacuous|axis|axes)(?![\w(`'\"=-])",
    re.IGNORECASE,
)


def messages(source):
    """Every string with a space in it, but for docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in strings if isinstance(node.value, str) and " " in node.value]


def helps(cli_command):
    yield cli_command.help or ""
    for parameter in cli_command.params:
        yield f"{getattr(parameter, 'help', '')} {parameter.metavar}"
    for below in getattr(cli_command, "commands", {}).values():
        yield from helps(below)


def texts():
    for path in PACKAGE.rglob("*.py"):
        yield from ((path.name, text) for text in messages(path.read_bytes()))
    for path in PACKAGE.rglob("*.html*"):
        yield path.name, re.sub(r"(?s)\{[{%#].*?[}%#]\}|<.*?>", " ", path.read_text(encoding="utf-8"))
    for path in DATA.rglob("*.toml"):
        yield path.name, re.sub(r"(?m)^\s*(#.*|\[.*\]$|[\w.]+ =)", "", path.read_text(encoding="utf-8"))
    for path in NOTEBOOKS.glob("*.ipynb"):
        cells = json.loads(path.read_bytes())["cells"]
        yield from ((path.name, "".join(cell["source"])) for cell in cells if cell["cell_type"] == "markdown")
    yield from (("--help", text) for text in helps(typer.main.get_command(build())))
    yield from ((name, inspect.getdoc(getattr(rocmlab, name)) or "") for name in rocmlab.__all__)


def test_no_jargon_reaches_a_user():
    assert [(where, found[0]) for where, text in texts() if (found := JARGON.search(text))] == []


def test_jargon_is_told_from_a_name():
    source = '''"""The axes."""\nkey = "axes"\ncss = f"rl-axis-{n} wide"\nsaid = f"The axis {n} separates"'''
    assert list(filter(JARGON.search, messages(source))) == ["The axis "]


@pytest.mark.parametrize(
    ("given", "in_terminal", "in_notebook"),
    [
        (("each_kind", True), "--each-kind", "each_kind=True"),
        (("timing", False), "--no-timing", "timing=False"),
        (("device", "cuda:1"), "--device cuda:1", 'device="cuda:1"'),
        (("fail_pattern",), "--fail-pattern", "`fail_pattern`"),
    ],
)
def test_an_option_is_named_as_its_user_gives_it(monkeypatch, given, in_terminal, in_notebook):
    assert (spell_option(*given), spell_command("doctor")) == (in_terminal, "`rocmlab doctor`")
    monkeypatch.setitem(sys.modules, "ipykernel.kernelapp", sys)
    assert (spell_option(*given), spell_command("doctor")) == (in_notebook, "`rocmlab.doctor()`")


def test_a_refusal_in_a_notebook_names_parameters(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ipykernel.kernelapp", sys)
    (taken := tmp_path / "run.jsonl").write_text("mine")
    with pytest.raises(rocmlab.LabError, match="or pass overwrite=True"):
        rocmlab.hunt("conv", out=taken)
    with pytest.raises(rocmlab.LabError, match=r"python=\[old, new\]"):
        rocmlab.compare("conv")
