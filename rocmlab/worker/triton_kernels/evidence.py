"""The facts about a wrong launch that the lab needs, to word its answer and to look for a fix."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from rocmlab.model.result import leading_check
from rocmlab.model.triton_faults import LONG_SUM, MISCOMPILED, OVERFLOW, STRAY_READ, STRAY_WRITE
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.tensor_files import SUFFIX
from rocmlab.worker.recorder.nonfinite import has_numbers
from rocmlab.worker.recorder.sites import Sites
from rocmlab.worker.triton_kernels.sample import GridSample
from rocmlab.worker.triton_kernels.script import NoTritonScript, write_script
from rocmlab.worker.triton_kernels.verdict import LaunchVerdict

REPEATS = 5  # of a wrong launch, on copies, to learn whether it always is


@dataclass(frozen=True)
class WrongLaunch:
    """A launch with a serious verdict, and the sample that has shown it."""

    verdict: LaunchVerdict
    sample: GridSample
    kernel: Any
    options: dict[str, Any]  # such as num_warps
    tuner: Any  # the autotuner that has chosen those, or None
    launch_on_copies: Callable[[GridSample], list[Any]]

    def _other_configs(self) -> list[str]:
        """Return the autotuner's other configs that can run, the fastest first."""
        if self.tuner is None:
            return []
        timings = getattr(self.tuner, "configs_timings", None) or dict.fromkeys(self.tuner.configs, 0.0)
        times = {str(one): min(ms) if isinstance(ms, (list, tuple)) else ms for one, ms in timings.items()}
        times.pop(str(self.tuner.best_config), None)
        return [config for config in sorted(times, key=times.__getitem__) if times[config] < math.inf]

    def _is_steady(self) -> bool:
        """Return whether the launch is wrong each time that it is repeated."""
        sample = self.sample
        if any(output.is_read and not output.dtype.is_floating_point for output in sample.outputs):
            return False  # it may have overwritten its own indexes
        with suppress(Unjudged, RuntimeError):
            for _ in range(REPEATS):
                sample.read_results(self.launch_on_copies(sample))
                if all(check.passed or check.minor for check in sample.check(sample.got)):
                    return False
            return True
        return False

    def _script(self, stem: Path) -> dict[str, str]:
        path, output = stem.with_suffix(SUFFIX), leading_check(self.verdict.checks).name
        try:
            script = write_script(self.sample, output, self.kernel, self.options, path)
        except (NoTritonScript, OSError) as reason:
            return {"no_script": str(reason)}
        return {"script": script, "tensors": str(path)}

    def facts(self, stem: Path | None) -> dict[str, Any]:
        """Return the facts as JSON. The name of a file of tensors may begin with `stem`."""
        launch, line, place = self.sample.launch, self.verdict.line, Sites("", "".join(sys.argv[:1]))._place
        programs = self.sample.truth.programs
        assert line
        facts = {
            "fault": self.verdict.fault,
            "line": place(line.path, line.number),
            "text": line.text,
            "access": self.verdict.access,
            "defined": place(launch.functions[0].path, launch.functions[0].line),
            "triton": sys.modules["triton"].__version__,
            "backend": launch.target[0] if launch.target else "interpreter",
            "settings": self.options,
            "configs": self._other_configs(),
            "has_dot": any(".dot" in source.text for source in launch.functions),
            "has_loop": any(" range(" in one.text or ".range(" in one.text for one in launch.functions),
            "narrow": any(has_numbers(tensor) and tensor.itemsize == 2 for _, tensor, _ in launch.tensors),
        }
        if self.verdict.fault == MISCOMPILED:
            facts.update(self._script(stem) if stem else {}, is_steady=self._is_steady())
        elif self.verdict.fault in (OVERFLOW, LONG_SUM):  # in every program, and so at no rare value
            facts["is_steady"] = self.sample.wrong_programs() == len(programs) >= min(2, self.sample.count)
        elif self.verdict.fault in (STRAY_READ, STRAY_WRITE):
            facts["is_steady"] = not self.sample.truth.reads_whole_numbers
        return facts
