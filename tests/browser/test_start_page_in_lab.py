"""start_here, the form and the paste box, as a new user meets them."""

import base64
import io
import json
import sys
import venv

import nbformat
import pytest
from PIL import Image
from playwright.sync_api import expect

import rocmlab
from rocmlab.engine import interpreter
from rocmlab.engine.interpreter import find_python
from tests.browser.driving import (
    lab,
    open_notebook,
    open_offline,
    run_all,
    run_cells,
    save,
    set_height,
    switch_notebook,
    write_notebook,
)
from tests.browser.stand_in_comfyui import WORKFLOW, write_comfyui
from tests.pythons import CUDA, comfyui_portable, waiting
from tests.servers import PROMPT
from tests.waiting import survivors, until

MARKUP = "<img src=x onerror=alert(1)>"
OVERFLOWS = f"""
import torch
model = torch.nn.Sequential()
model.add_module({MARKUP!r}, torch.nn.Linear(4, 4))
model[0].weight.data.fill_(float(open("data/x.txt").read()))
print(model.half()(torch.full((2, 4), 200.0).half()).mean())
"""
LOG = "miopen_type_traits.hpp:151:10: fatal error: 'type_traits' file not found\nmiopenStatusUnknownError"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "my project/data").mkdir(parents=True)
    (folder / "my project/data/x.txt").write_text("200")
    (folder / "my project/my train.py").write_text(OVERFLOWS, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def page(browser, home):
    """A page on start_here, which the lab opens by itself. The first test runs it; others replace it."""
    with lab(home, HOME=str(home), USERPROFILE=str(home)) as address:
        yield (opened := open_notebook(browser, address, height=720))
        opened.close()


def saved_headlines(page, home):
    """Save the open notebook, and return the headlines that its file holds of the widgets."""
    save(page)
    name = page.evaluate("window.jupyterapp.shell.currentWidget.context.path")
    cells = nbformat.read(home / "rocmlab-notebooks" / name, 4).cells
    marks = [
        output.get("metadata", {}).get("rocmlab", {}) for cell in cells for output in cell.get("outputs", ())
    ]
    return [summary["headline"] for mark in marks for summary in mark.get("kept", ())]


def pid_in(path):
    """Wait until a program has written its pid to `path`, and return it."""
    return int(until(lambda: path.exists() and path.read_text()))


def gets_the_browsers_menu(page, field):
    page.wait_for_function("!!window.rocmlabMenu")  # its script may load after that of the field
    page.evaluate("window.addEventListener('contextmenu', (event) => (window.menu = event), true)")
    field.click(button="right")
    return page.evaluate("!window.menu.defaultPrevented") and not page.locator(".lm-Menu").count()


def test_each_task_leads_to_the_next_and_its_answer_is_saved(page, browser, home):
    run_all(page)
    start_page, task = page.locator(".rl-start-page"), page.locator(".rl-task:visible")
    expect(start_page.get_by_role("tab", name="Explain this error")).to_be_in_viewport()

    start_page.get_by_role("tab", name="Explain this error").click()
    task.get_by_label("Log", exact=True).fill(LOG)
    task.locator('.rl-banner:has-text("C++ standard headers")').wait_for()
    start_page.locator(".rl-next").get_by_role("button", name="Check my GPU").click()
    task.locator(".rl-checks").first.wait_for()
    assert ("No GPU was checked" in task.inner_text()) == ("operators on cpu" in task.inner_text())

    start_page.get_by_role("tab", name="Investigate my program").click()
    task.get_by_label("Script").fill(f'"{home / "my project/my train.py"}"')
    assert gets_the_browsers_menu(page, task.get_by_label("Script"))
    task.get_by_role("button", name="Investigate").click()
    task.locator('.rl-answer:has-text("overflows")').wait_for()  # so it has found data/x.txt
    assert f"in the layer {MARKUP} (Linear)" in task.locator(".rl-answer").inner_text()
    page.wait_for_function("document.querySelectorAll('.rl-start-page .gtitle').length == 3")
    assert MARKUP in task.locator(".annotation-text").first.text_content()
    assert start_page.locator("img").count() == 0
    expect(task.get_by_role("button", name="Share")).to_be_visible()

    written = home / "rocmlab-notebooks/my_train-investigation"
    task.locator('summary:has-text("fixed.py")').click()
    with page.expect_download() as download:
        task.get_by_role("link", name="Download fixed.py").click()
    assert download.value.path().read_bytes() == (written / "fixed.py").read_bytes()
    investigation, _, diagnosis = saved_headlines(page, home)
    assert "overflows" in investigation and "C++ standard headers" in diagnosis

    report, trouble = open_offline(browser, written / "report.html")
    report.wait_for_function("document.querySelectorAll('.gtitle').length == 3")
    assert MARKUP in report.locator(".rl-answer").inner_text()
    assert (report.locator("img").count(), trouble) == (0, [])


def test_a_python_is_found_or_typed_and_holds_for_the_other_notebooks(page, home, request):
    notebooks = home / "rocmlab-notebooks"
    request.addfinalizer(lambda: interpreter.remember_python(notebooks, sys.executable))
    comfyui = comfyui_portable(home / "Desktop/ComfyUI_portable")
    venv.create(home / "my app/venv", symlinks=sys.platform != "win32")
    (torch := next((home / "my app").rglob("site-packages")) / "torch").mkdir()
    (torch / "version.py").write_text(CUDA)
    (torch / "__init__.py").write_text(waiting(home / "importing"))
    set_height(page, 3000)
    run_cells(page, "import rocmlab\nrocmlab.start()")
    listed = page.get_by_role("radio", name="ComfyUI torch 2.9.1 ROCm 7.2")
    listed.click()
    page.get_by_text("Remembered").wait_for()
    assert listed.is_checked() and interpreter.read_remembered_python(notebooks).python == comfyui
    page.get_by_role("tab", name="Investigate my program").click()
    expect(page.get_by_label("Script")).to_have_value(str(home / "Desktop/ComfyUI_portable/ComfyUI/main.py"))

    page.get_by_placeholder("Not listed?").fill(f'"{home / "my app"}"')
    page.keyboard.press("Enter")
    page.get_by_role("radio", name="torch 2.4.1 CUDA 12.4", checked=True).wait_for()
    page.get_by_role("tab", name="Check my GPU").click()
    pid = pid_in(home / "importing")
    page.get_by_role("button", name="Stop").click()
    assert survivors([pid]) == []
    asks = "from rocmlab.engine.pool import Pool\nprint(Pool().python)"
    write_notebook(home, "other", asks)
    switch_notebook(page, "other")
    run_all(page)
    expect(page.locator(".jp-OutputArea-output pre")).to_have_text(find_python(home / "my app"))


def shared_page(page, task):
    """Press Share, and return the page that it offers."""
    task.get_by_role("button", name="Share").click()
    with page.expect_download() as download:
        task.get_by_role("link", name="Download report").click()
    return download.value.path().read_text(encoding="utf-8")


def test_one_click_and_one_request_lead_to_a_servers_fix_and_its_pictures_stay_private(page, home):
    folder = write_comfyui(home / "AI" / "ComfyUI <i>mine")
    set_height(page, 720)
    run_cells(page, "import rocmlab\nrocmlab.start(device='cpu')")
    card, task = page.locator(".rl-application", has_text="ComfyUI <i>mine"), page.locator(".rl-task:visible")
    card.get_by_role("button", name="Investigate ComfyUI").click()

    link = task.get_by_role("link", name="Open http://127.0.0.1:")
    expect(link).to_be_in_viewport()
    with page.expect_popup() as opened:
        link.click()
    queue = "(body) => fetch('/api/prompt', { method: 'POST', body }).then((reply) => reply.status)"
    assert opened.value.evaluate(queue, json.dumps({"prompt": WORKFLOW})) == 200
    opened.value.close()

    answer = task.locator(".rl-answer")
    expect(answer).to_contain_text("--fp32-vae")
    assert "proven" in answer.inner_text().lower() and "Quixote decoder" in answer.inner_text()
    assert (link.count(), task.get_by_role("button", name="Stop").count()) == (0, 0)
    sources = task.locator(".rl-pictures img").evaluate_all("(all) => all.map((it) => it.src.split(',')[1])")
    pictures = (Image.open(io.BytesIO(base64.b64decode(source))) for source in sources)
    assert [picture.convert("L").getpixel((0, 0)) for picture in pictures] == [0, 100]
    assert not (folder / "last.png").exists()

    save(page)
    notebooks = home / "rocmlab-notebooks"
    notebook = notebooks / page.evaluate("window.jupyterapp.shell.currentWidget.context.path")
    files = (rocmlab.report(notebook, home / "notebook.html"), notebooks / "main-investigation/report.html")
    words = (PROMPT, "Quixote", "zebulon")
    for text in (shared_page(page, task), *(file.read_text(encoding="utf-8") for file in files)):
        assert "--fp32-vae" in text and not [private for private in (*sources, *words) if private in text]
    assert PROMPT not in notebook.read_text(encoding="utf-8")

    task.get_by_label("Show my pictures").check()
    expect(task.get_by_role("link", name="Download report")).to_have_count(0)
    text = shared_page(page, task)
    assert [private for private in (*sources, *words) if private in text] == sources


def test_elsewhere_the_folder_is_named_and_a_new_run_ends_the_old_one(page, home):
    (home / "my project/reads.py").write_text("open('data/x.txt')")
    (home / "my project/waits.py").write_text(waiting("pid"))
    cells = ("import rocmlab\nrocmlab.investigation_form(device='cpu')", "rocmlab.diagnose()")
    set_height(page, 3000)
    run_cells(page, *cells)
    form, box = page.locator(".rl-task").first, page.locator(".rl-task").nth(1)

    assert gets_the_browsers_menu(page, box.get_by_label("Log", exact=True))
    box.get_by_label("Log", exact=True).fill(LOG)
    box.locator(".rl-banner").wait_for()
    for script, shown in (("gone.py", "there is no script"), (home / "my project/reads.py", "lies beside")):
        form.get_by_label("Script").fill(str(script))
        form.get_by_role("button", name="Investigate").click()
        form.locator(f'.rl-banner:has-text("{shown}")').wait_for()
    assert f"It ran in the folder {home / 'rocmlab-notebooks'}" in form.inner_text()
    investigation, diagnosis = saved_headlines(page, home)
    assert "FileNotFoundError" in investigation and "C++ standard headers" in diagnosis

    form.get_by_label("Script").fill("waits.py")
    form.get_by_label("Run in").fill(str(home / "my project"))
    form.get_by_role("button", name="Investigate").click()
    pid = pid_in(home / "my project/pid")
    run_all(page)
    assert survivors([pid]) == []
