"""`rocmlab.capture`: from a script to a checked and timed case for each distinct call."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.api.questions import usual_asker
from rocmlab.api.results import Capture
from rocmlab.investigation.capture.steps import CaptureRequest, run_capture
from rocmlab.investigation.program.request import PathLike
from rocmlab.model.defaults import TIMEOUT_S
from rocmlab.views.capture_notes import CAPTURE_WORDING
from rocmlab.views.progress import working


@working("Preparing the capture")
def capture(
    script: PathLike | None = None,
    *,
    module: str | None = None,
    args: Sequence[object] | str = (),
    calls: int | None = None,
    seconds: float | None = None,
    tensors: PathLike | None = None,
    python: PathLike | None = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = TIMEOUT_S,
    out: PathLike | None = None,
    overwrite: bool = False,
    ops: str = "default",
    cwd: PathLike | None = None,
    yes: bool = False,
) -> Capture:
    """Run a script, or a `module`, unmodified; then check and time each distinct call that it made.

    `args` is a list, or one string that is split at spaces outside quotes. The script is stopped after
    `calls` calls or `seconds` seconds, if given. `tensors` names a folder for the real inputs, which the
    cases then use. Each case runs where the script ran it, unless `device` is given. `timeout` is how long
    one call may take, in the script and afterwards. `ops="all"` adds every other operator, as it was judged
    and timed in the script. `cwd` is the folder that it runs in; by default the present one. Your files
    are put back afterwards. `yes` checks the calls even after the script has hung the GPU.
    """
    request = CaptureRequest(
        script=script,
        module=module,
        args=args,
        calls=calls,
        seconds=seconds,
        tensors=tensors,
        python=python,
        device=device,
        timing=timing,
        timeout=timeout,
        out=out,
        overwrite=overwrite,
        ops=ops,
        cwd=cwd,
        yes=yes,
    )
    return Capture(**vars(run_capture(request, usual_asker(), CAPTURE_WORDING)))
