"""Each command is held at a known point until its progress has been seen, so nothing depends on speed."""

import json
import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE, Popen

import pytest

from rocmlab.api.doctor import check_installation
from rocmlab.api.results import Run
from rocmlab.engine import activity
from rocmlab.engine.plan import make_case
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.views.progress import log_steps, working
from tests.cli.terminal import ROCMLAB, Terminal
from tests.waiting import until

SPINNER = r"^\S \d+:\d\d "
WAITS = """
import pathlib, sys, time
def wait(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.02)
"""


def python(source):
    return [sys.executable, "-c", WAITS + textwrap.dedent(source)]


def test_a_slow_command_shows_its_time_and_leaves_nothing_in_the_json_or_on_the_screen(tmp_path):
    with Terminal([*ROCMLAB, "diagnose", "-", "--json"], tmp_path, stdin=PIPE, stdout=PIPE) as terminal:
        terminal.shows(SPINNER)
        printed, _ = terminal.process.communicate(b"KeyError: 'loss'\n")
        assert json.loads(printed)["findings"] == []
        assert terminal.lines == [""]


def test_ctrl_c_erases_it(tmp_path):
    with Terminal([*ROCMLAB, "replay", "-"], tmp_path, stdin=PIPE) as terminal:
        terminal.shows(SPINNER)
        terminal.interrupt()
        assert (terminal.ends(), terminal.lines) == (130, [""])


def test_a_sweep_counts_its_cases_and_ends_with_its_table_alone(tmp_path):
    (tmp_path / "waits.py").write_text(f"{WAITS}wait('go')")
    with Terminal([*ROCMLAB, "run", "waits.py", "--no-timing"], tmp_path) as terminal:
        terminal.shows(SPINNER + ".*0 of 1 case done")
        (tmp_path / "go").touch()
        assert terminal.ends() == 0
        assert any(line.startswith("pass ") for line in terminal.lines)
        assert not any("case done" in line for line in terminal.lines)


def test_a_replay_from_python_counts_its_cases(plant, tmp_path):
    plant("import time; torch.nn.functional.conv2d = lambda *args, **kwargs: time.sleep(600)")
    log = "MIOpenDriver conv -n 1 -c 1 -H 4 -W 4 -k 1 -y 1 -x 1 -F 1\n"
    with Terminal(python(f"import rocmlab; rocmlab.replay({log!r}, device='cpu')"), tmp_path) as terminal:
        terminal.shows(SPINNER + ".*0 of 1 case done")


def test_it_gives_way_to_a_programs_output_and_keeps_its_unended_line(tmp_path):
    source = """
        from rocmlab.engine.activity import doing
        from rocmlab.engine.child import echo_to
        from rocmlab.views.progress import working
        with working("Watching"):
            wait("first")
            echo_to(sys.stderr)(b"epoch 1\\n 40%")
            with doing("Shrinking"):
                wait("second")
            print("done")
    """
    with Terminal(python(source), tmp_path) as terminal:
        terminal.shows("Watching")
        (tmp_path / "first").touch()
        terminal.shows("Shrinking")
        (tmp_path / "second").touch()
        assert (terminal.ends(), terminal.lines) == (0, ["epoch 1", " 40%", "done", ""])


def test_nothing_is_drawn_while_a_program_has_the_terminal(tmp_path):
    source = """
        from rocmlab.engine.child import Child
        from rocmlab.engine.last_line import last_line
        with last_line() as line:
            line.show("before", 6)
            command = [sys.executable, "-c", "import sys; print(sys.stdout.isatty())"]
            with Child(command, listeners=[len], direct=True) as child:
                line.show("during", 6)
                child.wait()
    """
    with Terminal(python(source), tmp_path) as terminal:
        assert (terminal.ends(), terminal.lines) == (0, ["True", ""])
        assert "before" in terminal.raw and "during" not in terminal.raw


def test_a_legacy_windows_console_gets_ascii_that_fits_and_no_control_codes(tmp_path):
    source = """
        import rich.console
        from rocmlab.views.progress import working
        rich.console.detect_legacy_windows = lambda: True
        with working("[red]4 \\u00b5s\\x1b[2J of a long name that would wrap") as current:
            current.count(1, 2, "case")
            wait("go")
    """
    with Terminal(python(source), tmp_path, columns=40) as terminal:
        terminal.shows(SPINNER + r"\[red\]4 us\?\[2J")
        (tmp_path / "go").touch()
        assert (terminal.ends(), terminal.lines) == (0, [""])
        assert terminal.raw.isascii() and "\x1b" not in terminal.raw
        assert max(map(len, terminal.raw.split("\r"))) < 40


@pytest.mark.parametrize(("command", "drawn"), [("a-new-one", True), ("lab", False)])
def test_every_command_has_it_but_the_server(tmp_path, command, drawn):
    source = f"""
        from rocmlab.cli import main
        from rocmlab.engine.activity import is_shown
        app = main.build()
        app.registered_commands.clear()
        app.command("{command}")(lambda: print(is_shown()))
        app()
    """
    with Terminal([*python(source), command], tmp_path) as terminal:
        assert (terminal.ends(), terminal.lines) == (0, [str(drawn), ""])


def test_a_log_gets_a_line_for_a_step_of_a_search(plant, tmp_path):
    result = Result(make_case("eigh", {"shape": "1x1"}), "crash", machine=Machine().name)
    Run((Machine(),), (result,)).save(tmp_path / "run.jsonl")
    plant("import time; torch.linalg.eigh = lambda *args, **kwargs: time.sleep(600)")
    with Popen([*ROCMLAB, "shrink", "run.jsonl"], cwd=tmp_path, stderr=PIPE, text=True) as process:
        was_logged = any(
            re.fullmatch(r"\[\d+:\d\d\] Confirming the failure\n", line) for line in process.stderr
        )
        process.kill()
    assert was_logged


@pytest.mark.quick
@pytest.mark.parametrize(("lead", "logged"), [("rocmlab", "rocmlab"), ("{done} of {total} s", "3 of 9 s")])
def test_a_log_gets_one_line_for_each_step_however_short(capsys, lead, logged):
    with working("Starting"), log_steps(lead):
        activity.step("Watching", "1 call", 3, 9)
        with activity.doing("Starting torch"):
            pass
        activity.step("Watching", "2 calls", 3, 9)
        activity.step("Shrinking", "", 3, 9)
    activity.step("Unheard")
    assert capsys.readouterr().err.splitlines() == [f"[{logged}] Watching", f"[{logged}] Shrinking"]


@pytest.mark.quick
def test_a_widget_hears_each_step_of_its_own_thread_at_once():
    heard = []
    with (
        activity.doing("Starting"),
        activity.listening(lambda current: heard.append(current.text), delay=600),
    ):
        with ThreadPoolExecutor() as threads:
            threads.submit(activity.step, "Another thread's").result()
        activity.step("Watching", "1 call")
        assert heard == ["Watching: 1 call"]


def test_a_form_hears_the_doctors_steps_and_can_stop_it(plant):
    plant("import time; time.sleep(600)")
    heard, stop = [], Stop()

    def work():
        with activity.listening(lambda current: heard.append(current.doing), delay=0):
            check_installation(None, "cpu", 120, stop)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(work)
        until(lambda: "Starting torch" in heard)
        stop.request()
        assert isinstance(running.exception(), Stopped)
