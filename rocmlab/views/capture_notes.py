"""The notes that a capture's run keeps: how its script ended, and what its cases leave unchecked."""

from __future__ import annotations

from rocmlab.investigation.capture.steps import CapturedScript, CaptureWording
from rocmlab.ops import operators
from rocmlab.ops.core.spec import ranked_titles
from rocmlab.views import capture
from rocmlab.views.culprit import LATER_WORK_UNCHECKED, culprit_sentence
from rocmlab.views.headlines import script_ending


def _notes(script: CapturedScript) -> list[str]:
    notes = [script_ending(script.result), *script.result.notes, *script.notes, *script.run.summary.notes]
    if script.items:
        return notes
    if script.all_ops:
        return [*notes, "It made no torch call."]
    return [*notes, f"It made no {ranked_titles(operators().values(), 'or')} call in its own process."]


def _left_out(script: CapturedScript) -> str:
    """Return why the capture is no full check of the script, or nothing if it is one."""
    run, summary, gaps = script.run, script.run.summary, []
    if script.nonfinite:
        gaps.append(culprit_sentence(script.nonfinite, summary))
    if not script.all_ops:
        gaps.append(capture.other_operators(summary, script.ranked_ops))
    if any(gaps) or not script.items or script.result.is_finding:
        gaps.append(capture.next_step(run.program))
    if run.end.status is None and not run.end.failure:
        gaps.append(LATER_WORK_UNCHECKED)
    if summary.unseen:
        gaps.append(f"Not seen: {'; '.join(summary.unseen.values())}.")
    return " ".join(filter(None, gaps))


CAPTURE_WORDING = CaptureWording(culprit_sentence, _notes, _left_out)
