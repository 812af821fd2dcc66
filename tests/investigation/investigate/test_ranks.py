"""Programs whose ranks wait for each other, with Gloo on loopback."""

import json
import sys
import textwrap
from pathlib import Path

import pytest

from rocmlab.engine.stop import Stop
from rocmlab.investigation.program import supervision
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import program_of
from rocmlab.investigation.program.run import Watch, run_program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits
from tests import target
from tests.ops.planting import around_kernel

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names the loopback interface"),
    pytest.mark.skipif(target.IS_DEVICE_RUN, reason="the ranks would need a GPU each"),
]
SKIPS_ONE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    for step in range(4):
        loss = torch.ones(4) * step
        if dist.get_rank() == 1 and step == 2:
            continue
        dist.all_reduce(loss)
    dist.barrier()
"""
# Three ranks with no RANK, as vLLM's are. Rank 1 takes a detour before the second all-reduce, at line 11.
DETOUR = """\
import os, time, torch, torch.distributed as dist
def work(rank):
    dist.init_process_group("gloo", f"file://{{os.environ['MEETING']}}", rank=rank, world_size=3)
    pair, x = dist.new_group([0, 1]), torch.ones(4)
    if rank < 2:
        dist.broadcast(x, 0, pair)
    dist.all_reduce(x)
    dist.barrier()
    if rank == 1:
        {}
    dist.all_reduce(x)
    dist.barrier()
torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")
"""


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MEETING", str(outside / "meeting"))
    monkeypatch.setattr(supervision, "STUCK_S", 1.0)
    monkeypatch.setattr("rocmlab.investigation.program.run.INTERRUPT_S", 0.5)  # a waiting rank ignores it


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Makes one watched run of DETOUR. The user presses Stop once `stops` is true."""
    monkeypatch.chdir(tmp_path)

    def run(detour, stops=lambda run: False):
        Path("train.py").write_text(DETOUR.format(detour))
        stop, program = Stop(), program_of("train.py").under(sys.executable)

        def until(run):
            if stops(run):
                stop.request(final=False)
            return ""

        with Session(program) as session:
            return run_program(program, Change(), Limits(call_seconds=120), Watch(until=until), session, stop)

    return run


@pytest.mark.timeout(600)
def test_a_skipped_collective_under_torchrun(investigate, monkeypatch):
    options = ["--nproc-per-node", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    runs = []
    monkeypatch.setattr(supervision.Supervision, "wait", counting(supervision.Supervision.wait, runs))
    torchrun = str(Path(sys.executable).with_name("torchrun"))
    found = investigate(
        textwrap.dedent(SKIPS_ONE), torchrun, args=[*options, "--local-addr", "127.0.0.1", "train.py"]
    )
    answer = json.loads(json.dumps(found.to_dict()))
    assert (found.outcome, found.culprit, found.switches, len(runs)) == ("script", None, None, 1)
    assert (
        "rank 0 called all_reduce at train.py:7, where rank 1 called barrier at train.py:8"
        in answer["answer"][0]
    )
    assert answer["answer"][1].startswith("train.py:7, in collective 4")
    assert [answer["ranks"][key] for key in ("kind", "waiting", "missing")] == ["mismatch", [0], [1]]
    assert "issue.md" not in found.files and "last collectives" in found.files["report.html"].read_text()


def counting(function, calls):
    return lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs)


def test_a_rank_that_has_ended_is_named_and_not_the_closed_connection(watch):
    end = watch("return").end
    assert (end.is_ranks_mistake, end.ranks.kind, end.ranks.missing) == (True, "skipped", (1,))
    assert (end.ranks.collective.name, end.ranks.collective.line) == ("all_reduce", "train.py:11")


def test_a_rank_that_raises_keeps_its_own_error(watch):
    """Its connections close first, so the launcher may hear of the others' errors before its own."""
    end = watch("try: {}['label']\n        finally: dist.destroy_process_group(); time.sleep(600)").end
    assert not end.is_ranks_mistake and end.exception == "KeyError: 'label'"


def test_sizes_that_differ_are_the_programs_own(watch):
    end = watch("x = torch.ones(400)").end
    assert end.is_ranks_mistake and "more data in all_reduce" in end.message


def has_waited(run):
    return run.ranks.waited_seconds > 3 and len(run.ranks.wait.waiting) == 2


def test_at_stop_an_idle_rank_is_a_hang(watch):
    end = watch("time.sleep(600)", lambda run: has_waited(run) and run.now - run.active > 2).end
    assert (end.failure, end.is_ranks_mistake, end.ranks.kind) == ("timeout", True, "elsewhere")
    assert (end.ranks.missing, end.ranks.ranks[1].line) == ((1,), "train.py:10")


def test_at_stop_a_rank_at_work_is_no_hang(watch):
    end = watch("while True: x.sum(), time.sleep(0.01)", has_waited).end
    assert not end.is_ranks_mistake and not end.failure and end.ranks.missing == (1,)


def test_a_rank_that_is_stuck_in_a_kernel_keeps_that_culprit(watch, plant):
    plant(around_kernel("gelu.default", "import time; time.sleep(600)"))
    run = watch("torch.nn.functional.gelu(x)", lambda run: has_waited(run) and run.stuck_call_seconds())
    assert (run.culprits[0].op, run.end.ranks.kind, run.end.ranks.missing) == (
        "aten.gelu.default",
        "stuck",
        (1,),
    )
    assert not run.end.is_ranks_mistake
