"""The changes that may fix a faulty Triton kernel: its other launch settings, and wider inputs."""

from __future__ import annotations

import textwrap
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.engine import activity
from rocmlab.engine.process import START_S
from rocmlab.investigation.investigate.work_search import ChangeToTry, WorkFindings, WorkSearch
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.repro.script import run_script
from rocmlab.model import triton_faults as faults
from rocmlab.model.narrowing import TENSORS_BESIDE
from rocmlab.model.words import last_line
from rocmlab.model.work_kinds import PROGRAM

MOST_CONFIGS = 3  # of an autotuner's, that are tried
USUAL_WARPS = 4
STEADY_LAUNCH = "The same launch was wrong each time that it was repeated, and with this the kernel is right."
WRONG_SOURCE = "Its source fails in the interpreter too, at no rare value, and with this the kernel is right."
_KERNELS = "from triton.runtime.jit import JITFunction"
_INTERPRETED_KERNELS = "from triton.runtime.interpreter import InterpretedFunction as JITFunction"
_LAUNCH = """\
def change_launch():
    {kernels}
    run = JITFunction.run

    def changed_run(kernel, /, *args, **kwargs):
        if not ({is_kernel}):
            return run(kernel, *args, **kwargs)
{body}

    JITFunction.run = changed_run

change_launch()
"""
_WITH_SETTINGS = "return run(kernel, *args, **{{**kwargs, {name!r}: {value}}})"
_IN_FLOAT32 = """\
memories = {}  # each 16-bit storage, and its copy in float32

def widened(value):
    if not (torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16)):
        return value
    memory = value.new_empty(0).set_(value.untyped_storage())
    if memory.data_ptr() not in memories:
        memories[memory.data_ptr()] = memory, memory.float()
    return memories[memory.data_ptr()][1].as_strided(value.shape, value.stride(), value.storage_offset())

result = run(kernel, *map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
for memory, wide in memories.values():
    memory.copy_(wide)
return result"""
_ONE_CONFIG = """\
def change_tuning():
    from triton.runtime.autotuner import Autotuner
    prune = Autotuner.prune_configs

    def changed_prune(tuner, kwargs):
        configs = prune(tuner, kwargs)
        if {is_kernel}:
            return [config for config in configs if str(config) == {config!r}] or configs
        return configs

    Autotuner.prune_configs = changed_prune

change_tuning()
"""


@dataclass(frozen=True)
class TritonFindings(WorkFindings):
    """What is known of a faulty Triton kernel. Its `lines` have the line at which it goes wrong."""

    fault: str = ""  # one of those in model/triton_faults.py; empty if the interpreter did not tell
    defined: str = ""  # the kernel's file and line
    no_script: str = ""  # why a kernel that was compiled wrongly has none
    script_is_private: bool = False  # it has the user's own source


class TritonSearch(WorkSearch):
    """Tries other ways to launch a kernel. The recorder has already told what is wrong with it."""

    found: TritonFindings

    @property
    def _name(self) -> str:
        return self.culprit.function.rpartition(".")[2]

    def _is_kernel(self, function: str) -> str:
        """Return the test of whether a Python function, given as source, is the culprit's."""
        module = self.culprit.function.rpartition(".")[0]
        return f"{function}.__name__ == {self._name!r}" + (
            module and f" and {function}.__module__ == {module!r}"
        )

    def _launch_change(self, words: str, body: str, price: str) -> Change:
        kernels = _INTERPRETED_KERNELS if self.culprit.device == "cpu" else _KERNELS
        code = _LAUNCH.format(
            kernels=kernels, is_kernel=self._is_kernel("kernel.fn"), body=textwrap.indent(body, 8 * " ")
        )
        return Change(f"Launch {self._name} {words}", code=code, price=price)

    def _configs(self) -> Iterator[Change]:
        for config in self.culprit.facts.get("configs", ())[:MOST_CONFIGS]:
            yield Change(
                f"Have the autotuner of {self._name} take {config.partition(', num_ctas')[0]}",
                code=_ONE_CONFIG.format(is_kernel=self._is_kernel("tuner.base_fn"), config=config),
                price="That config is not its fastest.",
            )

    def _other_settings(self) -> Iterator[tuple[str, int]]:
        """Yield the settings with which Triton compiles the same source otherwise, the likeliest first."""
        facts = self.culprit.facts
        now = facts.get("settings", {})
        warps = now.get("num_warps", USUAL_WARPS)
        if facts.get("has_loop", True) and now.get("num_stages") != 1:
            yield "num_stages", 1  # no loop is pipelined
        yield "num_warps", warps // 2 or 2
        if self.machine.kind == "rocm":
            if facts.get("has_dot", True):  # the size of the matrix instruction; 0 lets Triton choose
                sizes = (size for size in (16, 32) if size != now.get("matrix_instr_nonkdim"))
                yield from (("matrix_instr_nonkdim", size) for size in sizes)
            yield "waves_per_eu", 2 if now.get("waves_per_eu") == 1 else 1  # how many registers it may use
        yield "num_warps", 1 if warps > 2 else 4

    def _settings(self) -> Iterator[Change]:
        for name, value in self._other_settings():
            body = _WITH_SETTINGS.format(name=name, value=value)
            yield self._launch_change(f"with {name}={value}", body, "The kernel may be slower.")

    def _wider_inputs(self) -> Iterator[Change]:
        if self.culprit.facts.get("narrow"):
            price = "Each launch copies its 16-bit tensors to float32 and back."
            yield self._launch_change("on float32 copies of its tensors", _IN_FLOAT32, price)

    def _check_script(self) -> None:
        """Run the recorder's script in a process of its own, and keep it if it shows the fault there."""
        facts, runs, found = self.culprit.facts, self.runs, self.found
        if "script" not in facts:
            return
        activity.step("Trying repro.py in a process of its own")
        runs.session.require_permission(runs.program.python, runs.stop)
        beside, seconds = {TENSORS_BESIDE: Path(facts["tensors"])}, START_S + runs.limits.call_seconds
        status, output = run_script(runs.pool_for(self.run), facts["script"], seconds, runs.stop, beside)
        if status == 1 and faults.SCRIPT_SAYS_WRONG in output:
            is_private = self.culprit.owner == PROGRAM
            self.found = replace(
                found, script=facts["script"], tensors=facts["tensors"], script_is_private=is_private
            )
        elif status == 0:
            self.found = replace(found, no_script="the same launch is right in a process of its own")
        else:
            why = last_line(output) if status else "it was cut short"
            self.found = replace(found, no_script=f"its trial in a process of its own failed: {why}")

    def changes(self) -> Generator[ChangeToTry]:
        facts = self.culprit.facts
        fault = facts.get("fault", "")
        known = {name: facts.get(name, "") for name in ("fault", "defined", "no_script")}
        self.found = TritonFindings((facts["line"],) if fault else (), **known)
        self._check_script()
        if fault in (faults.OVERFLOW, faults.LONG_SUM):
            changes = [*self._wider_inputs()]
        elif fault in (faults.STRAY_READ, faults.STRAY_WRITE):  # another block size may fit its tensors
            changes = [*self._configs()]
        else:
            changes = [*self._configs(), *self._settings(), *self._wider_inputs()]
        why = WRONG_SOURCE if fault in faults.OF_SOURCE else STEADY_LAUNCH
        for change in changes:
            yield ChangeToTry(change, why if facts.get("is_steady") else "")
