import pytest

from rocmlab import LabError
from rocmlab.investigation.program.cell import NotebookCell
from rocmlab.lab.magic import cell_panel


def toggles(text, notebook=None, **asked):
    return {axis.name: axis.default for axis in NotebookCell(text, notebook or {}, asked).axes}


@pytest.mark.quick
def test_the_names_that_get_toggles():
    text = "def f(x):\n    return x.to(device, dtype, memory_format=layout) * n * len(big) * unknown"
    notebook = {"n": 3, "big": object(), "x": 1, "len": 2}
    assert toggles(text, notebook) == {"device": "auto", "dtype": "float32", "layout": "contiguous", "n": "3"}
    assert toggles("dtype = torch.half\ndevice = 'cuda'\nn = 2") == {"device": "cuda", "dtype": "float16"}
    assert toggles("dtype = model.dtype\nfor layout in (): pass\ndef f(device): return device") == {}
    assert toggles("n = 2", n="4,8") == {"n": "4"}


@pytest.mark.quick
def test_a_toggle_replaces_the_first_value_and_defines_the_rest_after_the_cells_own_variables():
    text = "import os\nos.environ['A'] = '\u00e9'; n = (1 +\n  1)  # two\n"
    text += "x = F.relu(torch.ones(n, dtype=dtype))\nn = 5"
    cell = NotebookCell(text, {}, {"n": "2x3"})
    assert cell.source({"n": "2x3", "dtype": "bfloat16"}).splitlines() == [
        "import os",
        "os.environ['A'] = '\u00e9'; n = ((2, 3))  # two",
        "",
        "import torch",
        "import torch.nn.functional as F",
        "dtype = torch.bfloat16",
        "x = F.relu(torch.ones(n, dtype=dtype))",
        "n = 5",
    ]


@pytest.mark.parametrize(
    ("word", "value"),
    [("1e-3", 0.001), ("True", True), ("mean", "mean"), ("'2'", "2"), ("exit(3)", "exit(3)"), ("[1]", [1])],
)
def test_a_typed_value_is_never_code(word, value):
    names = {}
    exec(NotebookCell("got = n", {}, {"n": word}).source({"n": word}), names)
    assert names["got"] == value


def test_values_of_the_notebook_that_get_no_toggle_still_arrive():
    notebook = {"prompt": "a cat, sitting", "args": [1.5, "b"], "shape": (2, 3), "sizes": [2, 3]}
    cell, names = NotebookCell("got = prompt, args, shape, sizes + [4]", notebook, {}), {}
    exec(cell.source({axis.name: axis.default for axis in cell.axes}), names)
    assert names["got"] == ("a cat, sitting", [1.5, "b"], (2, 3), [2, 3, 4])


@pytest.mark.parametrize(
    "pasted",
    [
        "```python\nif 1:\n    x = 2\n```",
        "    if 1:\r\n        x = 2\r\n",
        ">>> if 1:\n...     x = 2\n>>> x\n2\n",
    ],
)
def test_lines_are_taken_as_issues_have_them(pasted):
    names = {}
    exec(NotebookCell(pasted, {}, {}).source({}), names)
    assert names["x"] == 2


def test_the_variables_that_it_reads_are_offered():
    text = "os.environ['SET'] = '1'\nos.environ['A'] == os.getenv(\"B\") or os.environ.get('C', 0)"
    assert NotebookCell(text, {}, {}).variables == ["A", "B", "C"]


@pytest.mark.parametrize(
    ("line", "text", "says"),
    [
        ("", "!pip list", "not Python"),
        ("", "# nothing", "empty"),
        ("dtpye=float16", "print(dtype)", "dtpye is no switch"),
        ("dtype=int3", "print(dtype)", "unknown dtype"),
        ("--repat 3", "pass", "--repat"),
        ("--python nowhere", "pass", "no Python at nowhere"),
    ],
)
def test_bad_input_is_refused_in_the_cell(line, text, says):
    with pytest.raises(LabError, match=says):
        cell_panel(line, text, {})


def test_the_line_sets_names_switches_and_variables(write):
    write("WORD = 'beside'", "helper.py")
    text = "import helper, os\n"
    text += "print(helper.WORD, N, os.environ['A'], os.environ['OMP_NUM_THREADS'])\nassert N < 2"
    panel = cell_panel("N=1,2 A=x threads=one", text, {})
    first, second = panel.wait().results
    panel.close()
    assert (first.verdict, first.details["stdout"]) == ("pass", "beside 1 x 1\n")
    assert second.case.label() == "cell.py N=2 threads=one A=x"
    assert 'File "cell.py"' in second.log


def test_under_papermill_it_gives_the_run_of_its_first_line(monkeypatch):
    monkeypatch.setattr("rocmlab.lab.magic.is_unattended", lambda: True)
    run = cell_panel("n=1,2 --fail-pattern 'got 2'", "print('got', n)", {})
    assert [result.verdict for result in run.results] == ["pass", "wrong"]
