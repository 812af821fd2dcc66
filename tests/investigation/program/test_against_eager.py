"""A program's compiled functions against eager. No test here needs inductor; the notebook's own run does."""

import json
import sys
from dataclasses import replace

import pytest

import rocmlab
from rocmlab.engine.stop import Stop
from rocmlab.investigation.program.against_eager import BUSY, FAILED_IN_REPEATS, TIMER, with_times
from rocmlab.investigation.program.cell import NotebookCell
from rocmlab.investigation.program.program import program_of
from rocmlab.investigation.program.run import run_program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits
from rocmlab.lab.magic import cell_panel
from rocmlab.lab.panel.subjects import _cell_variables
from rocmlab.model.case import Case
from rocmlab.model.function_times import function_times
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Check, Result
from rocmlab.views.plots.run import run_plots
from tests.impacts import run_of
from tests.lab.test_panel import press

PLANTED = """
def too_large(graph, inputs):
    return lambda *args: [output * 1.05 for output in graph(*args)]

@torch.compile(backend=too_large)
def scale(x):
    return x.sin() * 2

print("sum", scale(torch.ones(8, dtype=dtype)).sum())
"""
SEVERAL = """
import os, torch
os.makedirs("__pycache__")
log = open("__pycache__/calls", "w", buffering=1)

def noting(graph, inputs):
    print("compiles", file=log)
    def run(x):
        print(x.item(), torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), file=log)
        return graph(x)
    return run

@torch.compile(backend=noting)
def double(x):
    return x.mul_(2)

@torch.compile(backend="eager")
def once(waiting):
    return waiting.pop() + 1

layers = [torch.compile(torch.nn.Linear(4, 4), backend="eager") for _ in range(2)]
layers[1](layers[0](torch.ones(4))).sum().backward()
once([torch.ones(1)])
with torch.no_grad(), torch.autocast("cpu"):
    print("result", double(torch.ones(1)).item())
"""
SETTINGS = """
import torch, torch._dynamo

def show(backend, dynamic, **rest):
    config = getattr(backend, "config", {})
    print(backend.compiler_name, dynamic, *filter(config.get, ("debug", "max_autotune")))
    return lambda function: function

torch._dynamo.optimize = show
torch.compile(dynamic=False, options={"debug": True})(abs)
torch.nn.Identity().compile(mode="reduce-overhead")
"""


def test_a_cell_is_judged_and_timed_in_each_setting(write, monkeypatch):
    monkeypatch.setattr("rocmlab.lab.magic.is_unattended", lambda: True)
    notebook = {"python": ""}
    cell_panel(
        "--against-eager compile_backend=default,eager --python {python} --name got", PLANTED, notebook
    )
    notebook["got"].save("run.jsonl")
    run = rocmlab.load("run.jsonl")
    wrong, right = run.results
    assert (wrong.verdict, right.verdict) == ("wrong", "pass")
    assert wrong.ratio > 1 > right.ratio
    assert "scale" in wrong.message
    assert right.details["stdout"].count("sum") == 1
    assert (run.frame[["compile_us", "compiled_us", "eager_us"]] > 0).all(axis=None)
    titles = [plot["layout"]["title"]["text"].partition("</b>")[0] for plot in run_plots(run.results, run)]
    assert titles == ["<b>Error", "<b>Warm call", "<b>Compiling"]
    with pytest.raises(rocmlab.LabError, match="investigate"):
        rocmlab.workaround(notebook["got"])


def test_each_functions_last_call_is_repeated_as_it_was_made(write, tmp_path):
    program = program_of(write(SEVERAL)).under(sys.executable)
    with Session(program) as session:
        timed = run_program(program, TIMER, Limits(call_seconds=120), None, session, Stop())
    result = with_times(Result(Case("script", {}), "pass"), timed)
    assert timed.end.stdout == "result 2.0\n"
    times = function_times(result)
    assert {name: (bool(own.speedup), own.backward) for name, own in times.items()} == {
        "Linear": (True, 1),
        "once": (False, 0),
        "double": (True, 0),
    }
    assert all(own.compile_us for own in times.values())
    (note,) = set(result.notes) - {BUSY}
    assert note.startswith("once has no time for a warm call: calling it again raised IndexError")
    _, first, *repeats = (tmp_path / "__pycache__" / "calls").read_text().splitlines()
    assert (first, set(repeats)) == ("1.0 True False", {"2.0 True False"})


def test_a_crash_in_the_timers_repeats_fails_the_case_and_says_so(write):
    source = """
    import os, torch
    calls = []
    def fragile(graph, inputs):
        return lambda x: os.abort() if calls else graph(x)
    calls.append(torch.compile(lambda x: x + 1, backend=fragile)(torch.ones(1)))
    """
    (result,) = rocmlab.run(write(source), against_eager=True).results
    assert result.verdict == "crash"
    assert FAILED_IN_REPEATS in result.notes


def test_a_program_that_compiles_nothing_does_not_pass(write, cli):
    ran = cli("run", write("import torch; torch.ones(2) + 1"), "--against-eager", "--no-timing")
    assert ran.returncode == 2
    assert "nothing that torch.compile compiled" in ran.stdout


def test_the_switches_overrule_the_program_and_suit_each_other(write):
    switches = "compile_backend=aot_eager,inductor compile_mode=max-autotune compile_dynamic=on"
    without_inductor, with_it = rocmlab.run(write(SETTINGS), switches=switches).results
    assert without_inductor.details["stdout"] == "aot_eager True\n" * 2
    assert with_it.details["stdout"] == "inductor True debug max_autotune\ninductor True max_autotune\n"


def test_investigate_saves_the_cell_and_keeps_the_selected_setting(write, tmp_path):
    text = "import os\nif os.environ.get('MKL_NUM_THREADS') == os.environ['A'] == '1':\n"
    text += "    torch.ones(2, dtype=dtype) @ torch.ones(3, dtype=dtype)"
    write("mine", "cell.py")
    panel = cell_panel("dtype=float64 threads=one A=1", text, {})
    try:
        panel.wait()
        assert "cell-2.py:5" in press(panel, "Investigate")
    finally:
        panel.close()
    assert (tmp_path / "cell.py").read_text() == "mine"
    assert "dtype = torch.float64" in (tmp_path / "cell-2.py").read_text()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "says"), [("--python {nowhere}", "needs a variable"), ("--name a.b", "name of a variable")]
)
def test_a_bad_name_on_the_line_is_refused(line, says):
    with pytest.raises(rocmlab.LabError, match=says):
        cell_panel(line, "pass", {})


def run_with(*times):
    case = Case("script", {"script": "a.py", "against_eager": True})
    results = [
        Result(
            replace(case, switches={"compile_dynamic": word}),
            "pass",
            checks=(Check("f", True, 1.0, 4.0),),
            machine="cpu",
            details={"functions": {"<b>f": own}},
        )
        for word, own in zip(("on", "off"), times)
    ]
    return rocmlab.Run.of(RunRecord(run_of().machines, tuple(results)))


@pytest.mark.quick
def test_the_fastest_right_setting_is_named_with_the_calls_that_pay_for_it():
    slow = {"compile_us": 1e6, "compiled_us": 400, "eager_us": 200}
    text = run_with(slow, {**slow, "compiled_us": 100}).document().text()
    assert "At best, with compile_dynamic=off, compiled code is 2x faster" in text
    assert "pays off after about 10,000 calls" in " ".join(text.split())
    assert "2x slower" in text
    assert "pays off" not in run_with(slow).document().text()
    noisy = run_with({**slow, "compiled_us": 100, "eager_spread_us": 300}).document().text()
    assert "like eager" in noisy
    assert "pays off" not in noisy


@pytest.mark.quick
@pytest.mark.parametrize(("text", "offered"), [("x * weight", False), ("torch.linalg.eigvals(x)", True)])
def test_an_operators_variables_are_offered_only_for_a_word_that_names_it(text, offered):
    program = program_of(NotebookCell(text, {}, {}))
    assert ("TORCH_LINALG_PREFER_CUSOLVER" in _cell_variables(program)) == offered


@pytest.mark.quick
@pytest.mark.parametrize(
    "times", [{}, {"eager_us": 1e15, "compiled_us": 1e-300}, {"later": 1, "compile_us": 5}]
)
def test_any_times_in_a_run_file_can_be_shown(times):
    parts = run_with(times, times).view().parts
    assert "<b>f" not in "".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
