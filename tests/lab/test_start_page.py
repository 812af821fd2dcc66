"""The start page and its tasks, without a browser."""

import gzip
import os
import sys
from pathlib import Path

import pytest

import rocmlab
from rocmlab.diagnosis.reader import MAX_BYTES
from rocmlab.engine import interpreter
from rocmlab.engine.stop import Stopped
from rocmlab.investigation.applications import START_SCRIPT_SUFFIXES
from rocmlab.investigation.program.program import program_of
from rocmlab.knowledge.variables import env_grid
from rocmlab.lab import investigation_form
from rocmlab.lab.paste_box import PasteBox
from tests.diagnosis.known_logs import KNOWN
from tests.pythons import ROCM, application, comfyui_portable, environment, waiting
from tests.waiting import survivors, until

LOG = KNOWN["miopen-workspace-warning"].encode()


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def send(box, data, *, start=0, size=None, id=1):
    message = {"id": id, "name": "a.gz", "start": start, "size": size or len(data), "shell": "cmd"}
    box.field._handle_custom_msg(message, [memoryview(data)])
    until(lambda: not box.running)


@pytest.mark.quick
def test_the_box_joins_slices_and_ignores_stale_ones():
    box, data = PasteBox(), gzip.compress(LOG)
    send(box, data[:9], size=len(data))
    send(box, b"stale", start=9, id=0)
    assert box.diagnosis is None
    send(box, data[9:], start=9, size=len(data))
    assert box.diagnosis.findings[0].fixes[0].commands == ('set "MIOPEN_FIND_MODE=FAST"',)
    assert box.view().finding and "a.gz" in box.view().parts[0]


@pytest.mark.quick
def test_stop_ends_an_upload():
    box = PasteBox()
    send(box, LOG[:9], size=len(LOG))
    box.screen.status.cancel.click()
    send(box, LOG[9:], start=9, size=len(LOG))
    assert box.diagnosis is None and "Stopped" in box.screen.status.line.value


@pytest.mark.parametrize(
    ("data", "size", "reason"), [(b"\x89PNG", None, "image"), (b"a", MAX_BYTES + 1, "too large")]
)
def test_a_refusal_replaces_the_last_answer(data, size, reason):
    box = PasteBox()
    send(box, LOG)
    send(box, data, size=size, id=2)
    until(lambda: reason in box.screen.status.problem.value)
    assert box.diagnosis is None


@pytest.mark.quick
def test_a_start_page_that_has_checked_nothing_is_no_pass():
    page = rocmlab.start()
    with pytest.raises(rocmlab.LabError, match="nothing has been checked"):
        rocmlab.gate(page, fail=True)
    send(page._box, b"HIP out of memory")
    with pytest.raises(rocmlab.LabError, match="memory"):
        rocmlab.gate(page, fail=True)


@pytest.mark.quick
def test_only_a_python_that_the_user_chose_is_remembered(tmp_path):
    page = rocmlab.start(python=environment(tmp_path / "given"))
    (other := tmp_path / "run_amd_gpu.bat").touch(0o755)
    for typed, reason in ((other, "is not a Python"), (tmp_path / "gone", "There is no Python at")):
        page._choose_python(str(typed))
        assert reason in page._screen.problem.value
    assert interpreter.read_remembered_python(tmp_path) is None
    page._choose_python(sys.executable)
    assert (
        interpreter.read_remembered_python(tmp_path).python == sys.executable
        and not page._screen.problem.value
    )


@pytest.mark.quick
def test_the_form_refuses_an_unknown_argument_and_an_empty_script():
    with pytest.raises(rocmlab.LabError, match="did you mean fail_pattern"):
        rocmlab.investigation_form("a.py", fail_patern="nan")
    form = rocmlab.investigation_form()
    form.start()
    assert not form.running and "first field" in form.screen.status.problem.value


@pytest.fixture
def requests(monkeypatch):
    """The requests that forms have started. Each shows an address, and waits for Stop."""
    made = []

    def wait(request, front_end):
        made.append(request)
        front_end.show_address("http://127.0.0.1:8188")
        until(lambda: front_end.stop.requested)
        raise Stopped

    monkeypatch.setattr(investigation_form, "run_investigation", wait)
    return made


def press_application(page, started_by, requests):
    """Press the button of a way to start an application, then Stop, and return the request that it made."""

    def numbers():
        return [n for n, found in enumerate(page._applications) if found.started_by == started_by]

    page._investigate_application(str(until(numbers)[0]))
    until(lambda: 'href="http://127.0.0.1:8188"' in page._form.screen.notice.value)
    assert " disabled" in page._screen._applications.html
    page._form.stop()
    until(lambda: not page._form.running and not page._form.screen.notice.value)
    return requests.pop()


@pytest.mark.quick
def test_one_press_investigates_an_application_and_a_start_script_keeps_its_own_python(
    empty_home, requests, monkeypatch
):
    monkeypatch.setenv("PATH", str(Path(environment(empty_home / "no torch")).parent), prepend=os.pathsep)
    folder = application(empty_home / "a <b>&c/ComfyUI")
    python = environment(folder / "venv", ROCM)
    (start_script := folder / f"mine{START_SCRIPT_SUFFIXES[0]}").write_text(f'"{python}" main.py')
    (folder / f"plain{START_SCRIPT_SUFFIXES[0]}").write_text("python main.py")
    page = rocmlab.start()

    request = press_application(page, start_script.name, requests)
    assert (request.script, request.python, request.cwd) == (str(start_script), None, "")
    assert "a &lt;b&gt;&amp;c" in page._screen._applications.html and not request.share_pictures
    assert press_application(page, f"plain{START_SCRIPT_SUFFIXES[0]}", requests).python == python
    request = press_application(page, "main.py", requests)
    assert (request.script, request.python, request.cwd) == (str(folder / "main.py"), python, str(folder))
    assert interpreter.read_remembered_python(empty_home / "lab") is None


@pytest.mark.quick
def test_a_suggestion_never_replaces_what_the_user_has_typed(empty_home):
    python = comfyui_portable(empty_home / "ComfyUI_portable")
    page = rocmlab.start(python=python)
    fields = page._form._inputs
    until(lambda: fields["script"].value.endswith("main.py"))
    page._choose_python(sys.executable)
    assert fields["script"].value == fields["cwd"].value == ""
    fields["args"].value = "--mine"
    page._choose_python(python)
    assert (fields["script"].value, fields["args"].value) == ("", "--mine")


@pytest.mark.quick
def test_the_form_passes_on_the_variables_and_the_request_that_fill_it_in(requests):
    env = {"A": ["x,y z"], "B": [None]}
    form = rocmlab.investigation_form("a.py", env=env, request="curl $ROCMLAB_URL", share_pictures=True)
    form.start()
    (request,) = until(lambda: requests)
    form.close()
    assert (env_grid(request.env), request.request, request.share_pictures) == (
        env,
        "curl $ROCMLAB_URL",
        True,
    )


def test_closing_a_form_ends_its_program(tmp_path):
    (tmp_path / "a.py").write_text(waiting("pid"))
    form = rocmlab.investigation_form("a.py")
    form.start()
    pid = int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    form.close()
    assert survivors([pid]) == []
    assert [path.name for path in tmp_path.iterdir()] == ["a.py"]


def test_an_investigation_of_an_example_is_labelled():
    investigation = rocmlab.investigate(rocmlab.example("flash_only"), calls=1)
    assert (
        investigation.view().example
        and ">Example<" in investigation.view().parts[0]
        and "Example: " in repr(investigation)
    )
    assert not program_of(__file__).is_example
