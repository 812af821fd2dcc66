import json

from tests.browser.driving import command, lab, open_notebook, reload, restart, save, write_notebook

WAITS = "import pathlib, time\nwhile not pathlib.Path('go').exists():\n    time.sleep(0.02)\n"
IN_A_THREAD = """
from concurrent.futures import ThreadPoolExecutor
from rocmlab.engine.activity import is_shown
from rocmlab.views.progress import working

with ThreadPoolExecutor() as threads:
    print("drawn:", threads.submit(working("Behind a widget")(is_shown)).result())
"""


def test_progress_shows_in_a_cell_and_is_not_in_the_saved_notebook(browser, tmp_path):
    sweep = "import rocmlab\nprint(rocmlab.run('waits.py', timing=False).state)"
    path = write_notebook(tmp_path, "slow", sweep, IN_A_THREAD)
    folder = tmp_path / "rocmlab-notebooks"
    (folder / "waits.py").write_text(WAITS)
    with lab(tmp_path) as address:
        page = open_notebook(browser, address, path)
        command(page, "notebook:run-all-cells")
        page.locator(".jp-Cell").first.locator(".rl-progress", has_text="0 of 1 case done").wait_for()
        (folder / "go").touch()
        page.locator(".jp-OutputArea", has_text="drawn: False").wait_for()
        assert page.locator(".rl-progress").count() == 0
        save(page)
        restart(page)
        reload(page)
        page.locator(".jp-OutputArea", has_text="drawn: False").wait_for()
        shown = page.locator(".jp-OutputArea").all_inner_texts()
    assert " ".join(shown).split() == ["pass", "drawn:", "False"]
    outputs = json.loads((folder / "slow.ipynb").read_bytes())["cells"][0]["outputs"]
    assert [output["data"] for output in outputs if "data" in output] == [{}]
