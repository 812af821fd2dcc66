"""An issue about a wrong compiled region. It is for PyTorch's tracker, whatever the GPU."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.investigation.investigate.answer import Answer
from rocmlab.investigation.investigate.compiled_search import CompiledFindings
from rocmlab.model.record import RunRecord
from rocmlab.share.issue import issue_in_form, pytorch_fields
from rocmlab.share.issue_sections import LONGEST_OUTPUT, check_table, environment
from rocmlab.views.answer.compiled import cause_sentence, narrowing_remarks
from rocmlab.views.blocks import Block, Bullets, CodeBox, Log, Paragraph, Section, verbatim
from rocmlab.views.phrases import as_sentence
from rocmlab.views.redaction import redactor_for

_JUDGE = (
    "The reference is the same function, uncompiled and in float64, on copies of the same inputs. The budget "
    "is a few times the error that the uncompiled function has in its own dtypes."
)


def _title(answer: Answer, found: CompiledFindings) -> str:
    known, machine = found.narrowing, answer.machine
    what = "wrong gradients" if answer.culprit and answer.culprit.backward else "a wrong result"
    operations = list(dict.fromkeys(known.needed))
    subject = f" for {', '.join(operations)}" if 0 < len(operations) <= 5 else ""
    stage = f"[{known.stage}] " if known.stage else ""
    return f"{stage}torch.compile silently gives {what}{subject} on {machine.device_name or machine.device}"


def _reproduction(found: CompiledFindings) -> list[Block]:
    if not found.script:
        return [Paragraph(f"There is no script: {found.no_script or 'the work was stopped before that'}.")]
    ran = "needs only torch, and exits 1 while the fault is there. Run for this report, it showed the fault"
    blocks: list[Block] = [
        Paragraph(verbatim(f"This script {ran}:")),
        CodeBox(found.script, language="python"),
    ]
    if found.script_is_private:
        attach = "It holds parts of the program, so it is not pasted here: read it, and attach it if you may."
        blocks = [Paragraph(verbatim(f"`repro.py` {ran}. {attach}"))]
    blocks.append(Log(found.script_output, most_characters=LONGEST_OUTPUT))
    if found.tensors:
        blocks.append(
            Paragraph(verbatim("It loads saved tensors, which must be attached and lie beside it."))
        )
    return blocks


def compiled_issue(answer: Answer, found: CompiledFindings, about_fix: Sequence[str]) -> str:
    """Return the issue. It has none of the program's source, and none of its tensors."""
    assert answer.culprit and answer.culprit.result
    result, known = answer.culprit.result, found.narrowing
    part = (
        "The gradients of a compiled function differ"
        if answer.culprit.backward
        else "A compiled function differs"
    )
    facts = [as_sentence(cause)] if (cause := cause_sentence(known)) else []
    if known.step:
        facts.append("PyTorch's compiler bisector has named that.")
    workaround: list[Block] = [Paragraph(" ".join(about_fix) or "None was found.")]
    if known.fix and answer.workaround and known.fix.code in answer.workaround.snippet:
        workaround.append(CodeBox(known.fix.code, language="python"))
    description: list[Block] = [
        Paragraph(f"{part} from eager by more than rounding explains, with no error, on {answer.machine}."),
        Bullets([*facts, *narrowing_remarks(found)]),
        Section("To reproduce", _reproduction(found)),
        Section("Which side is wrong", [Paragraph(verbatim(_JUDGE)), check_table(result.checks)]),
        Section("Workaround", workaround),
    ]
    run = RunRecord((answer.machine,), (result,), answer.created)
    hide = redactor_for(run, found.script_output, arguments=answer.arguments)
    return issue_in_form(
        _title(answer, found), pytorch_fields(description, [environment(answer.machine)]), hide
    )
