import nbformat

from tests.browser.driving import command, lab, open_notebook

MARKERS = "document.querySelectorAll('.rl-plots .scatterlayer .point').length"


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


def test_a_variable_toggled_on_a_pasted_cell_changes_its_verdict(browser, tmp_path):
    (tmp_path / "rocmlab-notebooks").mkdir()
    cells = [nbformat.v4.new_code_cell(source) for source in ("import rocmlab", CELL)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "rocmlab-notebooks/a.ipynb"
    )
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
