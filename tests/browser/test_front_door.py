"""start_here, the form and the paste box, as a new user meets them."""

import sys
import venv
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from rocmlab.engine import remembered
from rocmlab.engine.interpreter import find_python
from tests.browser.driving import command, lab, open_notebook, open_offline, save, write_notebook
from tests.pythons import CUDA, comfyui_portable, waiting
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
def address(home):
    with lab(home, HOME=str(home), USERPROFILE=str(home)) as served:
        yield served


@pytest.fixture
def run_all(browser, address):
    """Opens a notebook in a workspace of its own, and runs it."""
    pages = []

    def opened(path, height=3000):
        workspace = f"/lab/workspaces/{Path(path).stem}/"
        pages.append(page := open_notebook(browser, address, path.replace("/lab/", workspace), height))
        command(page, "notebook:run-all-cells")
        return page

    yield opened
    for page in pages:
        page.close()


def kept(page, home, name):
    """The headlines that the notebook's file holds."""
    save(page)
    cells = nbformat.read(home / "rocmlab-notebooks" / f"{name}.ipynb", 4).cells
    outputs = (output for cell in cells for output in cell.get("outputs", ()))
    return [one["headline"] for out in outputs for one in out.metadata.get("rocmlab", {}).get("kept", ())]


def gets_the_browsers_menu(page, field):
    page.evaluate("window.addEventListener('contextmenu', (event) => (window.menu = event), true)")
    field.click(button="right")
    return page.evaluate("!window.menu.defaultPrevented") and not page.locator(".lm-Menu").count()


def test_each_task_leads_to_the_next_and_its_answer_is_saved(run_all, browser, home):
    page = run_all("/lab/tree/start_here.ipynb", height=720)
    door, task = page.locator(".rl-start-page"), page.locator(".rl-task:visible")
    door.get_by_role("tab", name="Explain this error").wait_for()
    expect(door.get_by_role("tab", name="Explain this error")).to_be_in_viewport()

    door.get_by_role("tab", name="Explain this error").click()
    task.get_by_label("Log", exact=True).fill(LOG)
    task.locator('.rl-banner:has-text("C++ standard headers")').wait_for()
    door.locator(".rl-next").get_by_role("button", name="Check my GPU").click()
    task.locator(".rl-checks").first.wait_for()
    assert ("No GPU was checked" in task.inner_text()) == ("operators on cpu" in task.inner_text())

    door.get_by_role("tab", name="Investigate my program").click()
    task.get_by_label("Script").fill(f'"{home / "my project/my train.py"}"')
    assert gets_the_browsers_menu(page, task.get_by_label("Script"))
    task.get_by_role("button", name="Investigate").click()
    task.locator('.rl-answer:has-text("overflows")').wait_for()  # so it has found data/x.txt
    assert f"in the layer {MARKUP} (Linear)" in task.locator(".rl-answer").inner_text()
    page.wait_for_function("document.querySelectorAll('.rl-start-page .gtitle').length == 3")
    assert MARKUP in task.locator(".annotation-text").first.text_content()
    assert door.locator("img").count() == 0
    assert task.get_by_role("button", name="Share").is_visible()

    written = home / "rocmlab-notebooks/my_train-investigation"
    task.locator('summary:has-text("fixed.py")').click()
    with page.expect_download() as download:
        task.get_by_role("link", name="Download fixed.py").click()
    assert download.value.path().read_bytes() == (written / "fixed.py").read_bytes()
    investigation, _, diagnosis = kept(page, home, "start_here")
    assert "overflows" in investigation and "C++ standard headers" in diagnosis

    report, trouble = open_offline(browser, written / "report.html")
    report.wait_for_function("document.querySelectorAll('.gtitle').length == 3")
    assert MARKUP in report.locator(".rl-answer").inner_text()
    assert (report.locator("img").count(), trouble) == (0, [])


def test_a_python_is_found_or_typed_and_holds_for_the_other_notebooks(run_all, home, request):
    notebooks = home / "rocmlab-notebooks"
    request.addfinalizer(lambda: remembered.write(notebooks, sys.executable))
    comfyui = comfyui_portable(home / "Desktop/ComfyUI_portable")
    venv.create(home / "my app/venv", symlinks=sys.platform != "win32")
    (torch := next((home / "my app").rglob("site-packages")) / "torch").mkdir()
    (torch / "version.py").write_text(CUDA)
    (torch / "__init__.py").write_text(waiting(home / "importing"))
    page = run_all(write_notebook(home, "choice", "import rocmlab\nrocmlab.start()"))
    found = page.get_by_role("radio", name="ComfyUI torch 2.9.1 ROCm 7.2")
    found.click()
    page.get_by_text("Remembered").wait_for()
    assert found.is_checked() and remembered.read(notebooks).python == comfyui
    page.get_by_role("tab", name="Investigate my program").click()
    expect(page.get_by_label("Script")).to_have_value(str(home / "Desktop/ComfyUI_portable/ComfyUI/main.py"))

    page.get_by_placeholder("Not listed?").fill(f'"{home / "my app"}"')
    page.keyboard.press("Enter")
    page.get_by_role("radio", name="torch 2.4.1 CUDA 12.4", checked=True).wait_for()
    page.get_by_role("tab", name="Check my GPU").click()
    until((home / "importing").exists)
    page.get_by_role("button", name="Stop").click()
    assert survivors([int((home / "importing").read_text())]) == []
    asks = "from rocmlab.engine.pool import Pool\nprint(Pool().python)"
    other = run_all(write_notebook(home, "other", asks))
    assert other.locator(".jp-OutputArea-output pre").inner_text().strip() == find_python(home / "my app")


def test_elsewhere_the_folder_is_named_and_a_new_run_ends_the_old_one(run_all, home):
    (home / "my project/reads.py").write_text("open('data/x.txt')")
    (home / "my project/waits.py").write_text(waiting("pid"))
    cells = ("import rocmlab\nrocmlab.investigation_form(device='cpu')", "rocmlab.diagnose()")
    page = run_all(write_notebook(home, "alone", *cells))
    form, box = page.locator(".rl-task").first, page.locator(".rl-task").nth(1)

    assert gets_the_browsers_menu(page, box.get_by_label("Log", exact=True))
    box.get_by_label("Log", exact=True).fill(LOG)
    box.locator(".rl-banner").wait_for()
    for script, shown in (("gone.py", "there is no script"), (home / "my project/reads.py", "lies beside")):
        form.get_by_label("Script").fill(str(script))
        form.get_by_role("button", name="Investigate").click()
        form.locator(f'.rl-banner:has-text("{shown}")').wait_for()
    assert f"It ran in the folder {home / 'rocmlab-notebooks'}" in form.inner_text()
    investigation, diagnosis = kept(page, home, "alone")
    assert "FileNotFoundError" in investigation and "C++ standard headers" in diagnosis

    form.get_by_label("Script").fill("waits.py")
    form.get_by_label("Run in").fill(str(home / "my project"))
    form.get_by_role("button", name="Investigate").click()
    until((home / "my project/pid").exists)
    pid = int((home / "my project/pid").read_text())  # now: the run's files go when it ends
    command(page, "notebook:run-all-cells")
    assert survivors([pid]) == []
