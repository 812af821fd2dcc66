"""Real Chromium and real JupyterLab, as users have them."""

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
from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")
_EDGE = r"C:\Program Files (x86)\Microsoft\Edge\Application\msedge.exe"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# anywidget gives a script 2 s to load. Here it has none, so that no test rests on the machine being quick.
_IMPATIENT = "{ const real = AbortSignal.timeout; AbortSignal.timeout = (ms) => real(ms === 2000 ? 0 : ms) }"


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, (*_NAMES, _EDGE))), None)
    if not path:
        pytest.skip("no Chromium, Chrome or Edge on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def lab(folder, command=(sys.executable, "-m", "rocmlab"), **variables):
    """Runs `rocmlab lab` in `folder`, and yields its address."""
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
    """Among the notebooks of the lab in `folder`. Returns its path for `open_notebook`."""
    (folder / "rocmlab-notebooks").mkdir(exist_ok=True)
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata=kernel)
    nbformat.write(notebook, folder / "rocmlab-notebooks" / f"{name}.ipynb")
    return f"/lab/tree/{name}.ipynb"


def open_notebook(browser, address, path="/", height=1400, width=1400):
    page = browser.new_page(viewport={"width": width, "height": height})
    page.set_default_timeout(120_000)
    page.add_init_script(_IMPATIENT)
    page.goto(f"{address}{path}?token=test")
    wait_for_kernel(page)
    return page


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def save(page):
    page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")


def restart(page):
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel().then(() => 0)")


def reload(page):
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    wait_for_kernel(page)


def command(page, name, **arguments):
    page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])


def open_offline(browser, path, **options):
    """Returns the page, and a list of every error it logs and request it makes."""
    page = browser.new_context(offline=True, **options).new_page()
    trouble = []
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
    page.goto(path.as_uri(), timeout=120_000)
    return page, trouble
