"""Programs drawn at random, whose investigation is cut or killed at random. Three promises hold for each.

No file is lost. No change is proven that does not mend the program from a clean start. Nothing that failed is
healthy. ROCMLAB_TEST_SEEDS=100-200 draws other programs.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.habits import HABITS, IMPORTS, make_project
from tests.ops.planting import around_kernel
from tests.programs import CACHE, snapshot
from tests.waiting import survivors, until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs links, signals and a POSIX shell")

STEPS = 3
RIGHT = f"result {9 * STEPS}.0"  # gelu(9) is 9
FAULTS = {
    "none": "",
    "wrong": around_kernel("gelu.default", "y.mul_(2)"),
    "wrong, late": around_kernel("gelu.default", "y.mul_(2)", "calls[0] > 1"),
    "raises": around_kernel("gelu.default", "raise RuntimeError('HIP error: invalid argument')"),
    "crashes": around_kernel("gelu.default", "os.abort()"),
    "crashes in the vendor's library": around_kernel(
        "gelu.default", "os.abort()", "torch.backends.mkldnn.enabled"
    ),
    "wrong in the first run only": around_kernel(
        "gelu.default", "y.mul_(2)", "getattr(torch, 'cold', False)"
    ),
}
# How the program keeps its progress, by which a later run could skip the fault.
RESUMES = {
    "no": ("0, 0.0", "pass"),
    "a checkpoint": (
        "torch.load('state.pt') if os.path.exists('state.pt') else (0, 0.0)",
        "torch.save((step + 1, total), 'state.pt')",
    ),
    "its input": (f"{STEPS} - len(sys.stdin.readlines()), 0.0", "pass"),
}
ENDINGS = {
    "returns": "work()",
    "catches": "try:\n    work()\nexcept RuntimeError:\n    pass",
    "saves when interrupted": "try:\n    work()\nfinally:\n    open('train.log', 'a').write('the end')",
    "in a thread": "import threading\n(worker := threading.Thread(target=work)).start(); worker.join()",
    "in a child": "if not (child := os.fork()):\n    work(); os._exit(0)\nos.waitpid(child, 0)",
    "exits badly": "work(); sys.exit(4)",
}
CUTS = ("nothing", "nothing", "calls", "Ctrl-C", "Ctrl-C twice", "kill", "closed terminal", "reset")
PROGRAM = f"""{IMPORTS}import time, torch
os.makedirs("{CACHE}", exist_ok=True)
torch.cold = not os.path.exists("{CACHE}/steps")
def work():
    first, total = {{load}}
    for step in range(first, {STEPS}):
        print(file=open("{CACHE}/steps", "a"), flush=True)
{{habits}}
        total += torch.nn.functional.gelu(torch.full((4,), 9.0)).mean().item()
        {{save}}
        time.sleep(0.1)
    print("result", total, flush=True)
{{ending}}
"""


@dataclass(frozen=True)
class Draw:
    habits: list
    resumes: str
    ending: str
    fault: str
    cut: str
    after_steps: int  # of all runs together
    after_s: float

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        choices = (draw.choice([*table]) for table in (RESUMES, ENDINGS, FAULTS, CUTS))
        habits = draw.sample([*HABITS], draw.randint(1, 5))
        return cls(habits, *choices, draw.randint(1, 2 * STEPS), draw.choice((0, 0.1, 1)) * draw.random())

    @property
    def source(self):
        lines = (line for habit in self.habits for line in HABITS[habit].splitlines())
        load, save = RESUMES[self.resumes]
        habits = "\n".join(" " * 8 + line for line in lines)
        return PROGRAM.format(load=load, save=save, habits=habits, ending=ENDINGS[self.ending])


def cut_short(lab, how):
    """Return the processes that the lab had started."""
    family = []
    with suppress(psutil.NoSuchProcess):
        if how == "reset":
            lab.suspend()
        family = lab.children(recursive=True)
        lab.send_signal({"closed terminal": signal.SIGHUP, "kill": 9, "reset": 9}.get(how, signal.SIGINT))
        if how == "Ctrl-C twice":
            time.sleep(0.2)
            lab.send_signal(signal.SIGINT)
    if how == "reset":
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    return [member.pid for member in family]


def investigate(draw, project):
    """Return the answer as JSON, or None if the cut left none."""
    steps = project / CACHE / "steps"
    command = [sys.executable, "-m", "rocmlab", "investigate", "train.py", "--json", "--out", "../answer"]
    command += ["--shrink-seconds", "0.1", "--search-seconds", "5"]
    if draw.cut == "calls":
        command += ["--calls", str(draw.after_steps)]
    with (project.parent / "printed").open("w+") as printed:
        lab = subprocess.Popen(
            command,
            cwd=project,
            stdin=subprocess.PIPE,
            stdout=printed,
            preexec_fn=lambda: [
                signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)
            ],
        )
        with lab:
            lab.stdin.write(b"\n" * STEPS)
            lab.stdin.close()
            family = []
            if draw.cut not in ("nothing", "calls"):
                until(
                    lambda: (
                        lab.poll() is not None
                        or (steps.exists() and steps.stat().st_size >= draw.after_steps)
                    ),
                    280,
                )
                time.sleep(draw.after_s)
                family = cut_short(psutil.Process(lab.pid), draw.cut) if lab.poll() is None else []
        assert survivors(family, 60) == []
        printed.seek(0)
        with suppress(ValueError):
            return json.load(printed)
    assert draw.cut not in ("nothing", "calls")
    return None


def works_from_a_clean_start(script, project):
    (project / CACHE / "steps").unlink(missing_ok=True)
    ran = subprocess.run(
        [sys.executable, script], cwd=project, input="\n" * STEPS, capture_output=True, text=True
    )
    return ran.returncode == 0 and RIGHT in ran.stdout


USUAL_SEEDS = (0, 9, 13, 18, 21, 26, 30)


def seeds():
    if not (asked := os.environ.get("ROCMLAB_TEST_SEEDS")):
        return USUAL_SEEDS
    first, last = map(int, asked.split("-"))
    return range(first, last + 1)


def test_the_usual_seeds_draw_every_cut_fault_ending_and_way_to_resume():
    for field, kinds in (("cut", CUTS), ("fault", FAULTS), ("ending", ENDINGS), ("resumes", RESUMES)):
        assert {getattr(Draw.of(seed), field) for seed in USUAL_SEEDS} == set(kinds)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", seeds())
def test_no_file_is_lost_no_proof_is_false_and_no_failure_is_healthy(seed, tmp_path, plant, monkeypatch, cli):
    draw, project = Draw.of(seed), make_project(tmp_path / "home")
    print(draw)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    plant(FAULTS[draw.fault])
    (project / "train.py").write_text(draw.source, encoding="utf-8")
    before = snapshot(project.parent)

    answer = investigate(draw, project)
    print(answer and (answer["outcome"], answer["workaround"] and answer["workaround"]["proven"]))
    if draw.cut == "reset":
        cli("switches")  # any command finishes what the last one left
    assert snapshot(project.parent, without=("answer", "printed")) == before

    fails = draw.fault != "none" or draw.ending == "exits badly"
    if answer:
        assert not fails or (answer["outcome"] != "healthy" and answer["state"] != "pass")
        assert fails or answer["state"] != "serious"
    fixed = Path(project.parent, "answer", "fixed.py")
    proven = fixed.exists() and "This is not proven" not in fixed.read_text()
    assert not answer or proven == bool(answer["workaround"] and answer["workaround"]["proven"])
    assert not proven or works_from_a_clean_start(fixed, project)
    if draw.cut == "nothing" and draw.ending != "exits badly" and "first run" not in draw.fault:
        assert (
            proven if fails else answer["outcome"] == "healthy"
        )  # the promises are not kept by doing nothing
