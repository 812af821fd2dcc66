"""From a click in JupyterLab until the verdict and its plot are drawn, against a new Python."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.common import fresh_case_seconds, report
from tests.browser.driving import chromium, command, lab, open_notebook, write_notebook

SHAPE = (20, 100, 35, 45)
TOGGLES = {
    "layout": ("layout", "channels_last"),
    "dtype": ("dtype", "bfloat16"),
    "variable read late": ("PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM", "1"),
    "variable read at import": ("OMP_NUM_THREADS", "2"),
}
TIMED_CLICK = """async (button) => {
    const start = performance.now();
    button.click();
    const points = () => document.querySelectorAll(".rl-plots > :first-child .scatterlayer .point").length;
    const verdicts = () => document.querySelectorAll(".rl-panel .rl-cell[data-index]").length;
    while (verdicts() < 2 || points() < 2) {
        await new Promise(requestAnimationFrame);
    }
    return (performance.now() - start) / 1000;
}"""


def settle(page):
    page.wait_for_timeout(500)
    page.wait_for_selector('.rl-status:has-text("Done")')


def toggle_seconds(page, axis, value):
    chip = page.locator(f".rl-axis-{axis}").get_by_role("button", name=value, exact=True)
    settle(page)
    took = chip.evaluate(TIMED_CLICK)
    settle(page)
    chip.click()
    page.get_by_role("button", name="Run again").click()  # forget the result, so that the next toggle runs it
    return took


if __name__ == "__main__":
    baseline = fresh_case_seconds(SHAPE)
    source = f"import rocmlab\nrocmlab.explore('batchnorm', shape={SHAPE}, env={{'OMP_NUM_THREADS': None}})"
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser, lab(Path(scratch)) as address:
        page = open_notebook(browser, address, write_notebook(Path(scratch), "toggle", source))
        command(page, "notebook:run-all-cells")
        page.wait_for_selector(".rl-plots .point")
        page.wait_for_timeout(15_000)  # a person reads the first verdict while the other interpreters start
        for name, toggle in TOGGLES.items():
            report(
                f"{name} toggle", statistics.median(toggle_seconds(page, *toggle) for _ in range(5)), baseline
            )
