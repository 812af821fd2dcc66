"""Real Chromium and real JupyterLab, as users have them.

Loading JupyterLab's page is the slow part. So the tests of a file share one page, and mostly one kernel:
`run_cells` gives the open notebook new cells, and `switch_notebook` opens another.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import nbformat
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")
_EDGE = r"C:\Program Files (x86)\Microsoft\Edge\Application\msedge.exe"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# anywidget gives a script 2 s to load. Here it has none, so that no test rests on the machine being quick.
_IMPATIENT = "{ const real = AbortSignal.timeout; AbortSignal.timeout = (ms) => real(ms === 2000 ? 0 : ms) }"
_TIMEOUT_MS = 120_000
_REPLACE_CELLS = """(sources) => {
    const cells = window.jupyterapp.shell.currentWidget.model;
    const old = cells.sharedModel.cells.map((cell) => cell.id);
    const added = sources.map((source) => ({ cell_type: "code", source, metadata: { trusted: true } }));
    cells.sharedModel.insertCells(old.length, added);
    cells.sharedModel.deleteCellRange(0, old.length);
    cells.deletedCells.push(...old); // as JupyterLab's own Delete does
}"""
_SWITCH_NOTEBOOK = """async (path) => {
    const old = window.jupyterapp.shell.currentWidget;
    await old.sessionContext.shutdown();
    old.dispose();
    const opened = await window.jupyterapp.commands.execute("docmanager:open", { path });
    await opened.revealed;
    window.jupyterapp.shell.activateById(opened.id);
}"""

expect.set_options(timeout=_TIMEOUT_MS)


@contextmanager
def chromium():
    """Yield a browser, or skip the test if none is installed."""
    path = next(filter(None, map(shutil.which, (*_NAMES, _EDGE))), None)
    if not path:
        pytest.skip("no Chromium, Chrome or Edge on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def lab(folder, command=(sys.executable, "-m", "rocmlab"), **variables):
    """Run `rocmlab lab` in `folder`, and yield its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    private = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")
    env = {**os.environ, "JUPYTER_TOKEN": "test", **{name: str(folder / name) for name in private}}
    env |= variables
    arguments = ["lab", "--no-browser", "--ip=127.0.0.1", f"--port={port}", "--expose-app-in-browser"]
    with (folder / "lab.log").open("wb") as log:
        server = subprocess.Popen([*command, *arguments], cwd=folder, env=env, stdout=log, stderr=log)
    try:
        while True:
            assert server.poll() is None, (folder / "lab.log").read_text()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(psutil.Error):
            for process in (*psutil.Process(server.pid).children(recursive=True), server):
                with suppress(psutil.Error):
                    process.kill()
        server.wait()


def write_notebook(folder, name, *sources):
    """Write a notebook for the lab in `folder`, and return its path for `open_notebook`."""
    (folder / "rocmlab-notebooks").mkdir(exist_ok=True)
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata=kernel)
    nbformat.write(notebook, folder / "rocmlab-notebooks" / f"{name}.ipynb")
    return f"/lab/tree/{name}.ipynb"


def open_notebook(browser, address, path="/", height=1400, width=1400):
    """Return a new page on a notebook, once its kernel is ready."""
    page = browser.new_page(viewport={"width": width, "height": height})
    page.set_default_timeout(_TIMEOUT_MS)
    page.add_init_script(_IMPATIENT)
    page.on("dialog", lambda dialog: dialog.accept())  # a reload asks whether to leave the page
    page.goto(f"{address}{path}?token=test")
    wait_for_kernel(page)
    return page


def wait_for_kernel(page):
    page.wait_for_function("""() => {
        const context = window.jupyterapp?.shell.currentWidget?.sessionContext;
        return context?.isReady && context.session?.kernel?.status === "idle";
    }""")


def switch_notebook(page, name):
    """Close the open notebook and its kernel, and open `name` from its file, with a new kernel."""
    page.evaluate(_SWITCH_NOTEBOOK, f"{name}.ipynb")
    page.wait_for_function(
        "(path) => window.jupyterapp.shell.currentWidget?.context?.path === path", arg=f"{name}.ipynb"
    )
    wait_for_kernel(page)


def set_height(page, height):
    page.set_viewport_size({"width": page.viewport_size["width"], "height": height})


def run_all(page):
    """Run every cell, and wait until the last has ended."""
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells').then(() => 0)")


def replace_cells(page, *sources):
    page.evaluate(_REPLACE_CELLS, list(sources))


def run_cells(page, *sources):
    """Run these cells in place of the notebook's own. That closes the widgets of the old ones."""
    replace_cells(page, *sources)
    run_all(page)


def save(page):
    page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")


def restart(page):
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel().then(() => 0)")


def reload(page):
    page.reload()
    wait_for_kernel(page)


def command(page, name, **arguments):
    """Start one of JupyterLab's commands, and do not wait for it."""
    page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])


def open_offline(browser, path, **options):
    """Return the page of a file, and a list of every error it logs and request it makes."""
    page = browser.new_context(offline=True, **options).new_page()
    trouble = []
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
    page.goto(path.as_uri(), timeout=_TIMEOUT_MS)
    return page, trouble
