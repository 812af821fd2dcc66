"""The work of `rocmlab.watch`: the answer for a block of code that was recorded in this very process."""

from __future__ import annotations

from rocmlab.engine.sweep import timestamp
from rocmlab.investigation.investigate import blame
from rocmlab.investigation.investigate.answer import CUT_GAP, Answer, gaps_of, outcome_with_gaps
from rocmlab.investigation.recording.call_summary import summarize_calls
from rocmlab.investigation.recording.culprits import culprits
from rocmlab.investigation.recording.journals import Journals
from rocmlab.investigation.recording.run_end import CAUGHT, RunEnd
from rocmlab.knowledge.variables import variables
from rocmlab.model.errors import one_line
from rocmlab.worker import describe

_NOTICED_LATE = "The GPU had gone on before its NaN was noticed. `rocmlab.watch(wait=True)` judges that call."


def answer_for_block(journals: Journals, error: BaseException | None) -> Answer:
    """Return what the recorder saw in a block, which `error` may have ended. Nothing is run again."""
    journals.read()
    raised = one_line(error) if isinstance(error, Exception) else ""
    end = _end_of_block(journals, raised, was_interrupted=error is not None and not raised)
    seen, culprit = summarize_calls(journals), next(iter(culprits(journals, end)), None)
    gaps = gaps_of(seen, CUT_GAP if end.status is None else "")
    notes = list(seen.notes)
    if culprit:
        # A block cannot be repeated to gather evidence, so a call that raised is taken at its word.
        outcome = blame.outcome_with_culprit(culprit, seen, has_evidence=True)
        if raised:
            notes.append(f"The block raised {raised}")
        if culprit.how == "unseen":
            notes.append(_NOTICED_LATE)
    else:
        outcome = blame.outcome_without_culprit(end)
    devices = [name for name in seen.devices if name.startswith(("cpu", "cuda"))] or ["cpu"]
    return Answer(
        name="The block",
        outcome=outcome_with_gaps(outcome, gaps),
        call_summary=seen,
        machines=tuple(describe.machines(device, list(variables()))[0] for device in devices),
        culprit=culprit,
        notes=tuple(notes),
        created=timestamp(),
        end=end,
        gaps=gaps,
    )


def _end_of_block(journals: Journals, raised: str, was_interrupted: bool) -> RunEnd:
    """Describe a block's end as that of a program. A kernel's error that it caught is a failure too."""
    if raised:
        return RunEnd("", "error", status=1, log=raised, exception=raised)
    status = None if was_interrupted else 0
    if caught := journals.first_kernel_error():
        return RunEnd("", "error", status=status, cause=CAUGHT, exception=caught)
    return RunEnd("", status=status)
