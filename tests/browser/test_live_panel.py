"""The panel in JupyterLab. Here batch norm refuses a small channels_last input, and float64 can be held."""

import json
import os

import nbformat
import pytest
from playwright.sync_api import expect

import rocmlab
from tests.browser.driving import (
    command,
    lab,
    open_notebook,
    open_offline,
    reload,
    restart,
    run_all,
    run_cells,
    save,
    set_height,
    write_notebook,
)
from tests.faults import before_batch_norm
from tests.ops.planting import site_with
from tests.waiting import until

FAULT = """
if x.dtype == torch.float64 and os.path.exists({hold!r}):
    open({hold!r} + ".reached", "w").close()
    while os.path.exists({hold!r}):
        time.sleep(0.02)
if x.numel() < 100 and os.path.exists({hold!r} + ".small"):
    open({hold!r} + ".reached", "w").close()
    time.sleep(600)
if x.numel() < 100_000 and x.shape[1] > 1 and x.dtype != torch.float16 and not x.is_contiguous():
    raise RuntimeError("<b>no NHWC</b>")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def page(browser, folder):
    planted = site_with(before_batch_norm(FAULT.format(hold=str(folder / "hold"))), folder / "planted")
    path = write_notebook(folder, "panel", "")
    # An inherited PYTHONPATH stays, since it may be what chooses the rocmlab under test.
    python_path = os.pathsep.join(filter(None, [str(planted), os.environ.get("PYTHONPATH")]))
    with lab(folder, PYTHONPATH=python_path) as address:
        yield (opened := open_notebook(browser, address, path))
        opened.close()


@pytest.fixture
def show_panel(page, folder):
    """A function that runs cells, and returns the panel that they make."""

    def show(*sources, height=1400):
        set_height(page, height)
        run_cells(page, "import rocmlab", *sources)
        return page.locator(".rl-panel")

    yield show
    run_cells(page, "pass")  # the panel's workers end now, and cannot leave a marker for the next test
    for marker in folder.glob("hold*"):
        marker.unlink()


def explore(**settings):
    keywords = ", ".join(f"{name}={value!r}" for name, value in {"shape": "4x8x5x5", **settings}.items())
    return f"rocmlab.explore('batchnorm', device='cpu', {keywords})"


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def cells(panel, verdict):
    return panel.locator(f'.rl-cell[data-verdict="{verdict}"]')


def expect_status(panel, text="Done"):
    expect(panel.locator(".rl-status").first).to_contain_text(text)


def test_a_running_or_cancelled_sweep_shows_what_was_not_checked(show_panel, folder):
    (folder / "hold").touch()
    panel = show_panel(explore(dtype="float32,float64", seed="0,1,2", layout="contiguous"))
    until((folder / "hold.reached").exists)

    def expect_half_checked():
        expect(cells(panel, "pass")).to_have_count(3)
        expect(cells(panel, "not run")).to_have_count(3)
        expect(panel.locator(".rl-board .rl-banner")).to_contain_text("3 of 6")
        assert panel.locator(".rl-banner.rl-good").count() == 0

    expect_status(panel, "Checking 4 of 6")
    expect_half_checked()
    press(panel, "Cancel")
    expect_status(panel, "Cancelled: 3 of 6 checked")
    expect_half_checked()


def test_a_button_leaves_the_sweep_running_and_its_output_stays_with_its_case(page, show_panel, folder):
    (folder / "hold").touch()
    panel = show_panel(explore(dtype="float32,float64", layout="contiguous,channels_last"), height=800)
    selected = panel.locator(".rl-selected-case")
    until((folder / "hold.reached").exists)
    expect(cells(panel, "error")).to_have_count(1)
    press(selected, "Script")
    expect(selected.locator(".rl-status")).to_contain_text("Script for")
    expect(selected.get_by_role("button", name="Cancel")).to_be_in_viewport()
    expect_status(panel, "Checking 3 of 4")
    (folder / "hold").unlink()
    expect_status(panel, "Done: 4 of 4 checked")
    expect(selected).to_contain_text("showed the fault")
    with page.expect_download() as download:
        selected.get_by_text("Download repro.py").click()
    saved = folder / "rocmlab-notebooks" / selected.locator("p code").first.inner_text()
    assert "channels_last" in saved.read_text() == download.value.path().read_text()

    cells(panel, "pass").first.click()
    expect(selected).not_to_contain_text("showed the fault")
    cells(panel, "error").first.click()
    expect(selected).to_contain_text("showed the fault")
    press(selected, "Compare")
    expect(selected.get_by_text("Compare needs another Python")).to_be_in_viewport()


def test_shrink_selects_the_small_case_for_copying_saving_and_the_next_step(page, show_panel, folder):
    panel = show_panel(explore(layout="contiguous,channels_last"), height=3000)
    selected = panel.locator(".rl-selected-case")
    expect_status(panel)
    (folder / "hold.small").touch()
    press(selected, "Shrink")
    until((folder / "hold.reached").exists)
    expect(selected.locator(".rl-status")).to_contain_text("Trying smaller cases")
    press(selected, "Cancel")
    expect(selected).to_contain_text("a smaller case may exist")
    assert "No case nearby passes" not in selected.inner_text()
    (folder / "hold.small").unlink()

    press(selected, "Shrink")
    expect(selected.locator(".rl-status")).to_contain_text("Shrink: done")
    press(selected, "Save the small case")
    with page.expect_download() as download:
        selected.get_by_text("Download small.jsonl").click()
    small = rocmlab.load(download.value.path()).findings[0].case
    assert small == rocmlab.load(folder / "rocmlab-notebooks/small.jsonl").findings[0].case
    assert small["shape"] < (4, 8, 5, 5)
    expect(selected.locator("b").first).to_have_text(small.label())

    page.context.grant_permissions(["clipboard-read"])
    selected.get_by_role("button", name="Copy").first.click()
    assert f"shape={small['shape']}" in page.evaluate("navigator.clipboard.readText()")
    press(selected, "Script")
    expect(selected).to_contain_text("showed the fault")
    assert "4, 8, 5, 5" not in selected.inner_text()
    press(selected, "As in the grid")
    expect(selected.locator("b").first).to_contain_text("4x8x5x5")


def test_a_redraw_keeps_the_grid_where_it_was_scrolled_and_a_click_under_way(page, show_panel, folder):
    (folder / "hold").touch()
    shapes = ",".join(f"{n}x2x3" for n in range(2, 30))
    panel = show_panel(explore(shape=shapes, dtype="float32,float16,float64"), height=1600)
    until((folder / "hold.reached").exists)
    expect(cells(panel, "pass")).to_have_count(2)
    cells(panel, "pass").last.hover()
    page.mouse.down()
    grid = panel.locator(".rl-board .rl-scroll").first
    assert grid.evaluate("grid => (grid.scrollTop = 150, grid.scrollTop)") == 150
    (folder / "hold").unlink()
    expect(cells(panel, "pass")).to_have_count(84)
    assert grid.evaluate("grid => grid.scrollTop") == 150
    page.mouse.up()
    expect(panel.locator(".rl-selected-case b").first).to_contain_text("2x2x3 float16")
    expect(panel.locator(".rl-cell.rl-selected")).to_have_attribute("data-index", "1")


def test_variables_and_shapes_are_taken_as_people_type_them(show_panel):
    panel = show_panel(explore(), height=2000)
    adder, python = panel.get_by_placeholder("Add a variable"), panel.locator(".rl-code pre").last

    def add(text):
        adder.fill(text)
        adder.press("Enter")

    add("MIOPEN_USER_DB_PATH")
    expect(panel.locator(".rl-axis-MIOPEN_USER_DB_PATH")).to_be_visible()
    add("MIOPEN_FIND_MODE=1, 2")
    expect(python).to_contain_text("'MIOPEN_FIND_MODE': ['1', '2']")
    add("MY_FLAG=0, 1")
    expect(python).to_contain_text("'MY_FLAG': ['0', '1']")
    add("HSA_XNACK=true")
    expect(panel.locator(".rl-variables")).to_contain_text("0 or 1")
    for name in ("MY_FLAG", "MIOPEN_FIND_MODE"):
        press(panel.locator(f".rl-axis-{name}"), "×")
        expect(panel.locator(f".rl-axis-{name}")).to_have_count(0)
    expect(python).not_to_contain_text("env=")

    shape = panel.locator(".rl-axis-shape input")
    shape.fill("4X3X8X8, 2X3X4X4")
    shape.press("Enter")
    expect_status(panel, "Done: 2 of 2 checked")
    expect(python).to_contain_text("[(4, 3, 8, 8), (2, 3, 4, 4)]")


def test_share_writes_what_is_on_the_screen_without_names(page, show_panel, browser, folder):
    log = "/home/jbloggs/x.cpp:1:10: fatal error: 'type_traits' file not found\nmiopenStatusUnknownError"
    panel = show_panel(explore(), f"rocmlab.diagnose({json.dumps(log)})", height=3000)
    expect_status(panel)
    press(panel.locator(".rl-axis-layout"), "channels_last")
    expect_status(panel, "Done: 2 of 2")
    for number, text in ((1, "1 of 2 cases"), (2, "type_traits")):
        cell = page.locator(".jp-Cell").nth(number)
        press(cell, "Share")
        with page.expect_download() as download:
            cell.get_by_text("Download report").click()
        saved = folder / "rocmlab-notebooks" / download.value.suggested_filename
        assert download.value.path().read_bytes() == saved.read_bytes()
        assert b"jbloggs" not in saved.read_bytes()
        shared, trouble = open_offline(browser, saved)
        assert text in shared.inner_text("body") and not trouble
    assert saved.name == "report-2.html"


@pytest.mark.torch_fault("cpu-batchnorm-drift")
def test_the_layout_toggle_shows_a_real_fault_in_the_grid_and_the_plots(page, show_panel):
    panel = show_panel(explore(shape="16x3x224x224", values="offset"), height=3000)
    expect_status(panel)
    expect(panel.locator(".rl-banner")).to_contain_text("The case passes")
    points = panel.locator(".rl-plots .scatterlayer .point")
    expect(points).to_have_count(3)  # its error, its first call and its warm calls

    press(panel.locator(".rl-axis-layout"), "channels_last")
    expect(points).to_have_count(6)
    expect(panel.locator(".rl-selected-case b").first).to_contain_text("channels_last")
    expect(cells(panel, "wrong")).to_have_count(1)
    points.first.click(force=True)
    expect(panel.locator(".rl-selected-case b").first).to_contain_text("contiguous")

    ink = "getComputedStyle(document.querySelector('.rl-panel')).color"
    light = page.evaluate(ink)
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    page.wait_for_function(f"{ink} != '{light}'")


CELL = """%%rocmlab
import os
x = torch.ones(2, 3, dtype=dtype)
print(x.dtype)
if os.environ.get("SAFE_KERNELS") != "1":
    os.abort()
"""


def test_a_variable_toggled_on_a_pasted_cell_changes_its_verdict(show_panel):
    panel = show_panel(CELL, height=3000)
    expect(cells(panel, "crash")).to_have_count(1)
    variable, banner = panel.locator(".rl-axis-SAFE_KERNELS"), panel.locator(".rl-banner").first
    press(variable, "1")
    expect(banner).to_contain_text("SAFE_KERNELS")
    expect(cells(panel, "pass")).to_have_count(1)
    press(variable, "unset")
    expect(banner).to_contain_text("The case passes")

    press(panel.locator(".rl-axis-dtype"), "bfloat16")
    expect(banner).to_contain_text("All 2 cases pass")
    cells(panel, "pass").last.click()
    panel.locator('.rl-card pre:has-text("torch.bfloat16")').wait_for()


SWEEP_THREADS = "import threading\nsum(thread.name == 'rocmlab sweep' for thread in threading.enumerate())"


def test_a_new_run_closes_the_old_panel_and_the_last_result_outlives_the_page_and_the_kernel(
    page, show_panel, folder
):
    panel = show_panel(explore(layout="contiguous,channels_last"), SWEEP_THREADS, height=3000)
    for _ in range(2):
        run_all(page)
    expect_status(panel)
    assert page.locator(".jp-Cell").last.locator(".jp-OutputArea-output").inner_text().strip() == "1"
    notebook, saved_copy = page.locator(".jp-Notebook"), page.locator(".rl-kept")
    expect(saved_copy).to_be_hidden()
    save(page)
    stored = folder / "rocmlab-notebooks" / "panel.ipynb"
    assert stored.stat().st_size < 200_000
    (summary,) = nbformat.read(stored, 4).cells[1].outputs[-1].metadata["rocmlab"]["kept"]
    assert summary["finding"] and "1 of 2 cases" in summary["headline"]

    reload(page)
    expect(panel).to_contain_text("run this cell again")
    panel.locator(".rl-plots .point").first.wait_for()
    for lose in (restart, reload):
        lose(page)
        expect(saved_copy).to_be_visible()
        expect(panel).to_be_hidden()
        expect(saved_copy).to_contain_text("run this cell again")
        expect(cells(saved_copy, "error")).to_be_visible()
        assert not any(text in notebook.inner_text() for text in ("model not found", "Loading widget"))
