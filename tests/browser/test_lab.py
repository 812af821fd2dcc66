import nbformat
import pytest

from tests.browser.driving import command, lab, open_notebook, open_offline

MARKERS = "document.querySelectorAll('.rl-plots .scatterlayer .point').length"


@pytest.mark.torch_fault("cpu-batchnorm-drift")
def test_the_layout_toggle_changes_the_verdict_and_the_plots(browser, tmp_path):
    with lab(tmp_path) as address:
        page = open_notebook(browser, address, height=6000)
        command(page, "notebook:run-all-cells")
        panel = page.locator(".rl-panel")
        panel.locator('.rl-status:has-text("Done")').wait_for()
        page.wait_for_function(f"{MARKERS} == 3")  # its error, its first call and its warm calls
        assert "The case passes" in panel.locator(".rl-banner").inner_text()

        panel.locator(".rl-axis-layout").get_by_role("button", name="channels_last").click()
        panel.locator('[data-verdict="wrong"]').wait_for()
        page.wait_for_function(f"{MARKERS} == 6")
        assert "fails when layout is channels_last" in panel.locator(".rl-banner").inner_text()
        assert panel.locator('.legendtext:text-is("wrong")').count() == 2

        panel.locator('[data-verdict="pass"]').click()
        panel.locator('.rl-card b:has-text("float32 contiguous")').wait_for()
        page.locator(".jp-RenderedPlotly .point").first.wait_for()  # a plain run draws its plots too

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


def write_notebook(folder, *sources):
    (folder / "rocmlab-notebooks").mkdir()
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "rocmlab-notebooks/a.ipynb"
    )


def test_a_variable_toggled_on_a_pasted_cell_changes_its_verdict(browser, tmp_path):
    write_notebook(tmp_path, "import rocmlab", CELL)
    with lab(tmp_path) as address:
        page = open_notebook(browser, address, "/lab/tree/a.ipynb", height=3000)
        command(page, "notebook:run-all-cells")
        panel = page.locator(".rl-panel")
        panel.locator('[data-verdict="crash"]').wait_for()

        variable = panel.locator(".rl-axis-SAFE_KERNELS")
        variable.get_by_role("button", name="1").click()
        panel.locator('[data-verdict="pass"]').wait_for()
        panel.locator('.rl-banner:has-text("fails when SAFE_KERNELS is unset")').wait_for()
        variable.get_by_role("button", name="unset").click()
        panel.locator('.rl-banner:has-text("The case passes")').wait_for()

        panel.locator(".rl-axis-dtype").get_by_role("button", name="bfloat16").click()
        panel.locator('.rl-banner:has-text("All 2 cases pass")').wait_for()
        panel.locator('[data-verdict="pass"]').last.click()
        panel.locator('.rl-card pre:has-text("torch.bfloat16")').wait_for()


MARKUP = "<img src=x onerror=alert(1)>"
OVERFLOWS = f"""
import torch
print({MARKUP!r})
model = torch.nn.Sequential()
model.add_module({MARKUP!r}, torch.nn.Linear(4, 4))
model[0].weight.data.fill_(200)
print(model.half()(torch.full((2, 4), 200.0).half()).mean())
"""


def test_the_form_goes_from_a_script_to_its_answer_and_text_stays_text(browser, tmp_path):
    write_notebook(tmp_path, "import rocmlab", "rocmlab.investigation_form(device='cpu')")
    (tmp_path / "my train.py").write_text(OVERFLOWS, encoding="utf-8")
    with lab(tmp_path) as address:
        page = open_notebook(browser, address, "/lab/tree/a.ipynb", height=3000)
        command(page, "notebook:run-all-cells")
        panel = page.locator(".rl-panel")
        for script, shown in (
            ("gone.py", "there is no script"),
            (f'"{tmp_path / "my train.py"}"', "overflows"),
        ):
            panel.get_by_label("Script").fill(script)
            panel.get_by_role("button", name="Investigate").click()
            panel.locator(f'.rl-banner:has-text("{shown}")').wait_for()
        assert f"in the layer {MARKUP} (Linear)" in panel.locator(".rl-banner").inner_text()
        page.wait_for_function("document.querySelectorAll('.rl-plots .gtitle').length == 3")
        assert MARKUP in panel.locator(".annotation-text").first.text_content()
        assert panel.locator("img").count() == 0

    (report,) = tmp_path.glob("*/my_train-investigation/report.html")
    page, trouble = open_offline(browser, report)
    page.wait_for_function("document.querySelectorAll('.gtitle').length == 3")
    assert MARKUP in page.locator(".rl-banner").first.inner_text()
    assert (page.locator("img").count(), trouble) == (0, [])
