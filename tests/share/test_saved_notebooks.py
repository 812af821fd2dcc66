"""`rocmlab report NOTEBOOK.ipynb`, and the Python and the folder of `rocmlab notebook`."""

import json
import os
import re
import sys
import venv

import nbformat
import pytest
from nbconvert import HTMLExporter
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from traitlets.config import Config

import rocmlab
from rocmlab.api.exporter import PageExporter
from rocmlab.engine import interpreter
from rocmlab.engine.interpreter import remember_python
from rocmlab.lab import workspace
from rocmlab.share.export_summary import notebook_status
from rocmlab.share.jupyter_export import HTML_EXPORT_SETTINGS
from rocmlab.share.notebook_page import notebook_page
from rocmlab.share.saved_outputs import transcript
from rocmlab.views.view import View, code


def shown(headline, **facts):
    return new_output("display_data", **next(View(headline, (code(headline),), **facts).outputs()))


def notebook(*outputs, prose="", source="x"):
    return new_notebook(cells=[new_markdown_cell(prose), new_code_cell(source, outputs=list(outputs))])


def body(saved):
    return notebook_page(saved, "name", True).html.partition("</header>")[2]


STOP = new_output("error", ename="KeyboardInterrupt", evalue="", traceback=[])


@pytest.mark.parametrize(
    ("outputs", "words", "status"),
    [
        ([shown("e", finding=True, example=True), shown("fine")], ["note", "example"], 0),
        (
            [shown("w", finding=True, label="workaround"), shown("f", finding=True)],
            ["✗ finding", "workaround"],
            1,
        ),
        ([new_output("error", ename="FindingError", evalue="2 are wrong.", traceback=[])], ["✗ finding"], 1),
        ([shown("fine"), STOP], ["! stopped", "note"], 2),
        ([shown("half", gaps=("3 cases have no result",))], ["? incomplete"], 2),
    ],
)
@pytest.mark.quick
def test_the_summary_and_the_exit_status(outputs, words, status):
    page, entries = notebook_page(notebook(*outputs), "name", True)
    assert re.findall(r"rl-badge rl-[^>]*>([^<]*)", page) == words
    assert notebook_status(entries).exit_status() == status


@pytest.mark.quick
def test_a_notebook_of_the_first_release_exports_whole():
    summary = {"headline": "No headers.", "finding": True, "machine": ""}
    data = {"text/html": "<style>.old {}</style><div>What it found</div>"}
    old = notebook(new_output("display_data", data, metadata={"rocmlab": summary}))
    page, (entry,) = notebook_page(old, "n", True)
    assert (entry.headline, entry.overall_status.state) == ("No headers.", "serious")
    assert "<div>What it found</div>" in page and ".old" not in page


@pytest.mark.quick
def test_a_saved_notebook_is_not_run_and_claims_no_date(tmp_path):
    mark = tmp_path / "ran"
    nbformat.write(notebook(shown("fine"), source=f"open({str(mark)!r}, 'w')"), tmp_path / "n.ipynb")
    page = rocmlab.report(tmp_path / "n.ipynb", tmp_path / "n.html").read_text(encoding="utf-8")
    assert (mark.exists(), "Run on" in page, "as it was saved" in page) == (False, False, True)


@pytest.mark.quick
def test_widgets_empty_outputs_and_dead_links_leave_nothing():
    widget = {"text/plain": "HBox(children=())", "application/vnd.jupyter.widget-view+json": {}}
    unused = new_output("display_data", {"text/html": "<p>The form</p>"}, metadata={"rocmlab": {"kept": []}})
    outputs = (
        new_output("display_data", widget),
        new_output("display_data"),
        new_output("stream", text="\r \r"),
    )
    page = body(notebook(*outputs, unused, prose="[doctor](doctor.ipynb) [web](https://pytorch.org)"))
    assert (page.count('class="rl-block"'), re.findall(r'href="([^"]*)', page)) == (
        2,
        ["https://pytorch.org"],
    )


@pytest.mark.quick
def test_a_name_leaves_every_kind_of_output():
    figure = {"data": [{"name": "C:\\Users\\jbloggs\\", "y": [1]}]}
    forms = (
        {"text/html": '<a href="data:text/plain,jbloggs">/home/<b>jbloggs</b>/x</a><!-- jbloggs -->'},
        {"text/markdown": "# jbloggs"},
        {"application/json": {"jbloggs": 1}},
        {"application/vnd.plotly.v1+json": figure},
    )
    coloured = new_output("stream", text="jbl\x1b[0moggs")
    saved = notebook(coloured, *(new_output("display_data", data) for data in forms), prose="## jbloggs")
    assert "jbloggs" not in notebook_page(saved, "jbloggs", True).html
    assert "jbloggs" in notebook_page(saved, "name", False).html


@pytest.mark.quick
def test_both_exports_of_jupyters_menu_remove_names_and_scripts():
    hostile = new_output("display_data", {"text/html": "<p>/home/jbloggs/x</p><script>attack()</script>"})
    saved = notebook(shown("fine"), hostile)
    config = Config()
    config.HTMLExporter.preprocessors = [HTML_EXPORT_SETTINGS["HTMLExporter.preprocessors"]]
    config.HTMLExporter.filters = dict([HTML_EXPORT_SETTINGS["HTMLExporter.filters"].split("=")])
    for exporter in (PageExporter(), HTMLExporter(config=config, sanitize_html=True)):
        page, _ = exporter.from_notebook_node(saved)
        assert ("fine" in page, "jbloggs" in page, "attack()" in page) == (True, False, False)


@pytest.mark.parametrize(
    ("chunks", "text"),
    [
        ([("err", "\r1"), ("out", "a\r\n"), ("err", "\r2"), ("out", "b"), ("out", "c\n")], "a\n2\nbc"),
        ([("err", "\router 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A\router 1")], "inner 1\nouter 1"),
        ([("out", "a\n\nstep 1\b2\n")], "a\n\nstep 2"),
    ],
)
@pytest.mark.quick
def test_streams_are_joined_as_a_terminal_shows_them(chunks, text):
    assert transcript(chunks) == text


@pytest.mark.parametrize(
    ("content", "out", "says"),
    [
        (json.dumps(notebook()), "p.html", "has no outputs"),
        (json.dumps(notebook(STOP)), "p.md", "only as .html"),
        (json.dumps(notebook(STOP)), "p.xml", "only as .html"),
        (json.dumps(notebook(STOP))[:-9], "p.html", "cut short"),
        ("[1]", "p.html", "is not a notebook"),
        ("{}", "p.html", "is not a notebook"),
        (json.dumps(notebook(shown("x", gaps=5))), "p.html", "is damaged"),
    ],
)
def test_what_cannot_be_exported_is_refused(content, out, says, tmp_path):
    (tmp_path / "n.ipynb").write_text(content, encoding="utf-8")
    with pytest.raises(rocmlab.LabError, match=says):
        rocmlab.report(tmp_path / "n.ipynb", tmp_path / out)
    assert not (tmp_path / out).exists()


@pytest.fixture
def other(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    venv.create(tmp_path / "other", symlinks=sys.platform != "win32")
    return interpreter.find_python(tmp_path / "other")


def test_a_lab_remembers_its_python_until_told_otherwise(other, tmp_path):
    workspace.prepare_lab(tmp_path, other)
    assert f"Testing {other}, which" in workspace.prepare_lab(tmp_path, None)
    assert interpreter.find_python(None) == other
    workspace.prepare_lab(tmp_path, sys.executable)
    assert interpreter.find_python(None) == sys.executable


def test_a_remembered_python_that_is_gone_is_named(other, tmp_path):
    remember_python(tmp_path, f"{other}-gone")
    with pytest.raises(rocmlab.LabError, match="-gone, is gone"):
        workspace.prepare_run(tmp_path / "doctor.ipynb", None)
    assert workspace.prepare_run(tmp_path / "doctor.ipynb", other) == ""
    del os.environ[interpreter.PYTHON_VARIABLE]
    assert "-gone, is gone" in workspace.prepare_lab(tmp_path, None)


def test_a_notebook_tests_its_folders_python_and_can_run_there(other, cli, tmp_path):
    (folder := tmp_path / "my lab").mkdir()
    (folder / "expected.txt").write_text(other, encoding="utf-8")
    source = "from rocmlab.engine.interpreter import find_python\n"
    source += "assert open('expected.txt').read() == find_python(None)"
    nbformat.write(notebook(source=source), folder / "n.ipynb")
    remember_python(folder, other)
    ran = cli("notebook", "my lab/n.ipynb")
    assert (
        ran.returncode == 2 and f'expected.txt lies beside the notebook: add --cwd "{folder}"' in ran.stderr
    )
    ran = cli("notebook", "my lab/n.ipynb", "--cwd", "my lab", "--html", "page.html")
    assert (ran.returncode, (tmp_path / "page.html").exists()) == (0, True)
    assert f"Testing {other}" in ran.stdout and "shipped" not in ran.stdout
