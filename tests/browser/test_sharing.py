"""What a notebook keeps of a real lab, and its way to a page that is opened offline."""

import json
import sys
import venv

import nbformat
import pytest

from rocmlab.engine.interpreter import find_python, remember_python
from rocmlab.model.resources import DATA
from tests.browser.driving import (
    command,
    lab,
    open_notebook,
    open_offline,
    replace_cells,
    run_all,
    run_cells,
    save,
    switch_notebook,
)

LOG = (DATA / "examples" / "unsupported-gpu.log").read_text(encoding="utf-8")
PRIVATE_LOG = LOG.replace("HIP error", r"C:\Users\jbloggs\ComfyUI\main.py: HIP error")
SOURCE = 'print("<b>&amp; é $x$")\n\n\tend\n'
SAVED_COPY = """
from rocmlab.lab.widgets.output import LiveOutput
output = LiveOutput(placeholder="No form.")
output.display()
output.save_copy(View("Kept", ({"data": [{"y": [1, 2], "mode": "markers"}]},), finding=True))
"""
BARS = """
import sys
for step in range(30):
    print(f"\\r{step + 1:3}%|#| step", end="", file=sys.stderr, flush=True)
    print("loss", step, flush=True)
"""
WAITS = "import pathlib, time\nwhile not pathlib.Path('go').exists():\n    time.sleep(0.02)\n"
IN_A_THREAD = """
from concurrent.futures import ThreadPoolExecutor
from rocmlab.engine.activity import is_shown
from rocmlab.views.progress import working

with ThreadPoolExecutor() as threads:
    print("drawn:", threads.submit(working("Behind a widget")(is_shown)).result())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharing")


@pytest.fixture(scope="module")
def page(browser, folder):
    """A page on the shipped diagnose notebook. The first test runs it; the others replace its cells."""
    with lab(folder) as address:
        yield (opened := open_notebook(browser, address, "/lab/tree/diagnose.ipynb", height=3000))
        opened.close()


def export(page, entry, path, confirm=False):
    """Export through the File menu, and return the file's name. It may come in a window of its own."""
    downloads = []
    page.context.on("page", lambda window: window.on("download", lambda file: downloads.append(file)))
    page.on("download", lambda file: downloads.append(file))
    page.get_by_role("menuitem", name="File", exact=True).click()
    page.get_by_text("Save and Export Notebook As").click()
    page.locator("#jp-mainmenu-file-notebookexport").get_by_text(entry, exact=True).click()
    if confirm:
        page.locator(".jp-Dialog .jp-mod-accept").click()
    while not downloads:
        page.wait_for_timeout(50)
    downloads[0].save_as(path)
    return downloads[0].suggested_filename


def copied(page, box):
    page.context.grant_permissions(["clipboard-read"])
    box.get_by_role("button", name="Copy").click()
    return page.evaluate("navigator.clipboard.readText()").replace("\r\n", "\n")


def downloaded(page, box):
    with page.expect_download() as event:
        box.get_by_role("link").click()
    return event.value.suggested_filename, event.value.path().read_text(encoding="utf-8")


def test_a_pasted_log_leads_the_export_without_its_user(browser, page, folder, cli, tmp_path):
    run_all(page)
    page.get_by_label("Log", exact=True).fill(PRIVATE_LOG)
    page.locator(".rl-kept", has_text="jbloggs").wait_for(state="attached")
    headline = page.locator(".rl-live .rl-banner strong").first.inner_text().removeprefix("✗ ")
    assert export(page, "Rocmlab_page", tmp_path / "menu.html") == "diagnose.html"
    export(page, "HTML", tmp_path / "plain.html", confirm=True)
    ran = cli("report", folder / "rocmlab-notebooks" / "diagnose.ipynb", "--out", "command.html")
    assert (ran.returncode, ran.stdout.splitlines()[0]) == (1, f"finding: {headline}")

    for name in ("menu", "command", "plain"):
        assert "jbloggs" not in (tmp_path / f"{name}.html").read_text(encoding="utf-8")
        shown, trouble = open_offline(browser, tmp_path / f"{name}.html")
        text = shown.inner_text("body")
        assert headline in text and r"~\ComfyUI" in text
        assert not any(leftover in text for leftover in ("--rl-fg", "<details", "run this cell again"))
        if name != "plain":
            assert shown.locator("#findings .rl-badge").all_inner_texts() == ["✗ finding", "example"]
            assert (shown.locator("#findings a").first.inner_text(), trouble) == (headline, [])


def test_copy_and_download_in_the_lab_and_in_its_export(browser, page, tmp_path):
    view = f"from rocmlab.views.view import View, code\nView('A file', (code({SOURCE!r}, 'repro.py'),))"
    advice = "import rocmlab\nrocmlab.diagnose(example='batchnorm')"
    run_cells(page, BARS, view, advice, SAVED_COPY)
    export(page, "Rocmlab_page", tmp_path / "page.html")
    offline, trouble = open_offline(browser, tmp_path / "page.html")
    for where in (page, offline):
        where.bring_to_front()
        file, fix = where.locator(".rl-code:has(a)"), where.locator(".rl-command").first
        assert copied(where, file) == SOURCE
        assert copied(where, fix) == fix.locator("pre").text_content() != ""
        assert downloaded(where, file) == ("repro.py", SOURCE)
    offline.locator(".rl-kept .point").first.wait_for()
    assert offline.locator("#findings a").first.inner_text() == "Kept"
    lines = offline.locator("details.rl-printed:not([open]) pre").text_content().splitlines()
    assert [line for line in lines if "%" in line] == [" 30%|#| step"]
    assert (len(lines), trouble) == (31, [])


def test_a_choice_of_python_holds_in_a_notebook_that_is_open(page, folder, tmp_path):
    venv.create(tmp_path / "other", symlinks=sys.platform != "win32")
    other = find_python(tmp_path / "other")
    asking = "from rocmlab.engine.interpreter import find_python\nprint(find_python(None))"
    run_cells(page, asking)
    page.get_by_text(sys.executable).wait_for()
    remember_python(folder / "rocmlab-notebooks", other)
    try:
        run_all(page)
        page.get_by_text(other).wait_for()
    finally:
        remember_python(folder / "rocmlab-notebooks", sys.executable)


def test_progress_shows_in_a_cell_and_is_not_in_the_saved_notebook(page, folder):
    notebooks = folder / "rocmlab-notebooks"
    (notebooks / "waits.py").write_text(WAITS)
    replace_cells(page, "import rocmlab\nprint(rocmlab.run('waits.py', timing=False).state)", IN_A_THREAD)
    command(page, "notebook:run-all-cells")
    page.locator(".jp-Cell").first.locator(".rl-progress", has_text="0 of 1 case done").wait_for()
    (notebooks / "go").touch()
    page.locator(".jp-OutputArea", has_text="drawn: False").wait_for()
    assert page.locator(".rl-progress").count() == 0

    save(page)
    outputs = json.loads((notebooks / "diagnose.ipynb").read_bytes())["cells"][0]["outputs"]
    assert [output["data"] for output in outputs if "data" in output] == [{}]
    switch_notebook(page, "diagnose")
    page.locator(".jp-OutputArea", has_text="drawn: False").wait_for()
    assert " ".join(page.locator(".jp-OutputArea").all_inner_texts()).split() == ["pass", "drawn:", "False"]


def test_a_strangers_notebook_does_nothing(browser, cli, tmp_path):
    act = "document.title = 'acted'"
    html = f"""<p>kept</p><script>{act}</script><img src=x onerror="{act}"><a href="javascript:{act}">link</a>
        <meta http-equiv="refresh" content="0;url=about:blank"><style>#findings {{ display: none }}</style>
        <div style="position: fixed; inset: 0" id="findings">cover</div></div></div><form><input></form>
        <div class="rl-code"><button onclick="{act}">Copy</button><pre>ls\
<i class="anchor-link">; rm</i></pre></div>
        <div class="rl-plot" data-figure="broken"></div>"""
    forms = (
        {"text/html": html},
        {"application/javascript": act},
        {"image/svg+xml": f'<svg xmlns="http://www.w3.org/2000/svg" onload="{act}"/>'},
        {"application/vnd.plotly.v1+json": {"data": [{"y": [1, 2], "mode": "markers"}]}},
    )
    outputs = [nbformat.v4.new_output("display_data", data) for data in forms]
    cells = [nbformat.v4.new_markdown_cell(html), nbformat.v4.new_code_cell("x", outputs=outputs)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "theirs.ipynb")
    assert cli("report", "theirs.ipynb", "--out", "page.html").returncode == 0
    page, trouble = open_offline(browser, tmp_path / "page.html")
    page.locator(".point").first.wait_for()
    page.get_by_text("link", exact=False).last.click()
    assert copied(page, page.locator(".rl-code").last) == "ls"
    assert page.locator("#findings").is_visible() and page.get_by_text("kept").last.is_visible()
    assert page.locator("body :is(meta, form, input, .rl-block :is(style, script, a))").count() == 0
    assert (page.title(), trouble) == ("theirs · rocmlab", [])
