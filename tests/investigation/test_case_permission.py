"""Whatever repeats a case in a worker asks first, once a case has hung the GPU."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import rocmlab
from rocmlab.api import shrink as api
from rocmlab.api.results import Run
from rocmlab.engine.launcher import WorkerLauncher
from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Pool
from rocmlab.engine.process import Reply
from rocmlab.engine.stop import Stop
from rocmlab.engine.workers import Attempt, CaseOptions, Workers, result_of
from rocmlab.investigation.bisection import steps
from rocmlab.investigation.bisection.request import BisectRequest
from rocmlab.investigation.bisection.search import VersionRuns
from rocmlab.investigation.finding import evidence
from rocmlab.investigation.program.case_permission import gpu_risk_of, with_permission
from rocmlab.investigation.program.permission import GPU as GPU_RISK
from rocmlab.investigation.program.permission import Halted, Permission
from rocmlab.investigation.repro import script
from rocmlab.lab.panel.buttons import BUTTONS
from rocmlab.lab.panel.subjects import ButtonPress, OperatorSubject
from rocmlab.model.record import RunRecord
from rocmlab.model.result import IN_SEARCH, Result
from rocmlab.model.words import ALWAYS, NO, YES

pytestmark = pytest.mark.quick

GPU = replace(rocmlab.load("recorded:h100-batchnorm").machine, executable="")
CASE = make_case("batchnorm", {"shape": "8x8x8x8"}, {})
HANG = Reply(failure="timeout", message="no answer after 120 s")
FAULT = Reply(log="Memory access fault by GPU node-1 on address 0x7f0", failure="crash", message="SIGABRT")


class FailingGpu:
    """Stands for the workers of a GPU on which every case ends with `reply`. `runs` counts them."""

    def __init__(self, monkeypatch):
        self.reply, self.earlier, self.runs = FAULT, (), 0
        monkeypatch.setattr(Workers, "run_case", lambda _, function, case, *args, **more: self._run(case))
        monkeypatch.setattr(script, "run_script", lambda *args: (self._run(CASE), (1, ""))[1])
        monkeypatch.setattr(evidence, "run_script", lambda *args: (0, ""))  # it only lists the versions
        monkeypatch.setattr(Pool, "machines", lambda *args, **more: (GPU,))
        monkeypatch.setattr(WorkerLauncher, "start_ahead", lambda *args: None)
        monkeypatch.setattr(Permission, "_gpu_problem", lambda *args: "")

    def _run(self, case):
        self.runs += 1
        return Attempt(replace(result_of(case, self.reply), log=self.reply.log), self.reply, self.earlier)

    def saved(self):
        return RunRecord((GPU,), (replace(result_of(CASE, self.reply), machine=GPU.name),), "")


@pytest.fixture
def gpu(monkeypatch):
    return FailingGpu(monkeypatch)


def issue(run, folder, **options):
    return rocmlab.report(run, folder / "issue.md", **options).read_text(encoding="utf-8")


COMMANDS = {
    "shrink": lambda run, folder, **options: repr(rocmlab.shrink(run, **options)),
    "script": lambda run, folder, **options: rocmlab.script(run, **options).document().text(),
    "workaround": lambda run, folder, **options: repr(rocmlab.workaround(run, **options)),
    "report": issue,
    "replay": lambda run, folder, **options: rocmlab.replay(example=True, **options).document().text(),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_goes_on_after_a_gpu_fault_only_with_permission(name, gpu, tmp_path):
    said = " ".join(COMMANDS[name](gpu.saved(), tmp_path).split())
    assert gpu.runs == 1 and "nobody to ask" in said

    gpu.runs = 0
    assert "nobody to ask" not in COMMANDS[name](gpu.saved(), tmp_path, yes=True) and gpu.runs > 1


@pytest.mark.parametrize(("answers", "runs"), [([NO], 1), ([YES, YES, NO], 3), ([ALWAYS], None)])
def test_each_yes_allows_one_run(answers, runs, gpu, monkeypatch):
    gpu.reply, left = HANG, list(answers)
    monkeypatch.setattr(api, "usual_asker", lambda: lambda question, stop: left.pop(0))
    shrunk = rocmlab.shrink(gpu.saved()).shrunk
    assert not left and (gpu.runs == runs if runs else shrunk.smallest.case != CASE)


@pytest.mark.parametrize("button", ["Shrink", "Script", "Workaround", "Report"])
def test_a_button_of_the_panel_asks_too(button, gpu, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    subject, run = OperatorSubject("batchnorm", None, None), Run.of(gpu.saved())
    subject.ask = lambda question, stop: NO
    (action,) = (entry.action for entry in BUTTONS if entry.name == button)
    view = action(subject, ButtonPress(run, run.results[0], run, "", Stop()))
    assert gpu.runs == 1 and "as you chose" in " ".join(map(str, view.parts))


@pytest.mark.parametrize("yes", [False, True])
def test_a_bisection_tries_the_script_of_a_hang_only_if_it_may_hang_freely(yes, gpu):
    permission = Permission("it", yes, lambda question, stop: YES)
    permission.add_risk(GPU_RISK, "It hung.")
    work, bisector = SimpleNamespace(permission=permission), SimpleNamespace(side_of=lambda runs: None)
    bad = VersionRuns("2", result=gpu.saved().results[0], machine=GPU)
    found = steps._evidence(BisectRequest(), work, bisector, bad, sys.executable, Stop())
    assert "import torch" in found.script.source
    assert (gpu.runs > 0, "hangs or faults the GPU" in found.not_run) == (yes, not yes)


def test_a_hang_in_a_used_worker_is_kept_though_it_may_not_be_confirmed(gpu):
    gpu.reply, gpu.earlier = HANG, (CASE,)
    pool = with_permission(Pool(), Permission("it", False, None), Stop())
    result = pool.run(CASE, GPU, CaseOptions())
    assert (gpu.runs, result.verdict) == (1, "timeout") and "not run again" in result.notes[-1]


def test_a_long_search_and_a_timeout_on_the_cpu_are_no_hang():
    late = Result(CASE, "timeout")
    assert "hung on the GPU" in gpu_risk_of(late, GPU)
    assert not gpu_risk_of(replace(late, details={IN_SEARCH: True}), GPU)
    assert not gpu_risk_of(late, replace(GPU, kind="cpu"))


def test_a_long_search_is_told_from_a_hang_without_a_question(gpu):
    gpu.reply = replace(HANG, searching=True)
    with_permission(Pool(), Permission("it", False, None), Stop()).run(CASE, GPU, CaseOptions())
    assert gpu.runs == 2


def test_a_worker_that_survives_its_kill_ends_the_work_whatever_the_user_said(gpu):
    gpu.reply = replace(HANG, survivors=(os.getpid(),))
    pool = with_permission(Pool(), Permission("it", True, None), Stop())
    pool.run(CASE, GPU, CaseOptions())
    with pytest.raises(Halted, match="survived its kill"):
        pool.run(CASE, GPU, CaseOptions())
