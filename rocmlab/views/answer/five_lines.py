"""The five lines that lead an answer, in a hobbyist's words: from what happened to what was checked."""

from __future__ import annotations

import re

from rocmlab.investigation.investigate.answer import CUT_GAP, UNASKED_GAP, Answer
from rocmlab.investigation.program.printed import gpu_fault_in
from rocmlab.investigation.program.results import PIPE_ANSWERS
from rocmlab.investigation.recording.rank_wait import TOGETHER, RankWait
from rocmlab.investigation.recording.run_end import CAUGHT, USAGE
from rocmlab.model.errors import DEVICE_ERROR
from rocmlab.model.outcome import Outcome
from rocmlab.model.words import is_in_notebook, join_words, spell_command, spell_option
from rocmlab.model.work_kinds import CUSTOM, PROGRAM, TRITON
from rocmlab.views import layers
from rocmlab.views.answer import ranks
from rocmlab.views.answer.compiled import compiled_blame, compiled_place, findings_of
from rocmlab.views.answer.debug_agent import short_kernel_name
from rocmlab.views.answer.triton import triton_advice, triton_blame
from rocmlab.views.culprit import call_site, capitalised, what_happened
from rocmlab.views.phrases import as_sentence, count

WHAT_TO_DO = "What to do"
_RAISES = ("error", "misuse", "memory")
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_LIBRARY_FILE = re.compile(r"-packages|sitecustomize|^<|[Ll]ib.python|\\Lib\\")
_VENDORS = {"rocm": "PyTorch's or ROCm's", "cuda": "PyTorch's or CUDA's"}

# These are by how the culprit failed, and then by the outcome.
_BLAME_BY_FAILURE = {
    "overflow": "The dtype's: it was computed right, but the model's values are too large for it",
    "underflow": "The dtype's: it was computed right, but squared gradients are too small for float16",
    "mathematics": "The model's or the data's: any GPU would give this",
    "given": "The data's or the checkpoint's, or memory that was never written",
    "swallowed": "The data's or the checkpoint's. torch gave no sign of it",
    "memory": "The program needs more memory than was free",
}
_BLAME_BY_OUTCOME: dict[Outcome, str] = {  # `_whose_fault` works out the others
    "healthy": "Nobody's",
    "precision": "The dtype's: each call was computed right, but it has too few digits for this",
    "script": "The program's own, not the GPU's",
    "setup": "The installation's, not your program's",
}
_ADVICE_BY_FAILURE = {
    "overflow": "Use bfloat16 or float32 for this model, or scale its values down",
    "underflow": "Keep the weights and the optimizer's state in float32, and use autocast for speed",
    "mathematics": "Guard that operation, with an epsilon or a clamp, or lower the learning rate",
    "given": "Look for NaN in the data and in the checkpoint",
    "swallowed": "Look for NaN in what that call is given",
    "memory": "Use a smaller batch, image or model, or close what else uses the GPU",
    "slow": "No change that was tried is faster and still right. Fewer shapes mean fewer first calls",
}
_ADVICE_BY_OUTCOME: dict[Outcome, str] = {
    "precision": "Compute that part, and what feeds it, in float32",
    "script": "Mend the program at that line",
    "setup": "Install torch, torchvision and torchaudio again, as one build",
    "kernel": "No workaround was proven. Report the fault",
}


def five_lines(answer: Answer, starts_fixed_py: str = "", keeping: str = "") -> list[tuple[str, str]]:
    """Return each line after its label. `starts_fixed_py` names the command for that, if it was written.

    `keeping` takes its place for a start script or a notebook, and says how to keep the fix there.
    """
    return [
        ("What", _one_line(_what(answer))),
        ("Where", _one_line(_where(answer))),
        ("Whose fault", _one_line(_whose_fault(answer))),
        (WHAT_TO_DO, _what_to_do(answer, starts_fixed_py, keeping)),
        ("Checked", _one_line(_checked(answer))),
    ]


def _one_line(text: str) -> str:
    return as_sentence(" ".join(text.split()))


def _how(answer: Answer) -> str:
    """Return how the culprit failed, or nothing if there is none."""
    return answer.culprit.how if answer.culprit else ""


def _cause_of_end(answer: Answer) -> str:
    return answer.end.cause if answer.end else ""


def leading_wait(answer: Answer) -> RankWait | None:
    """Return the ranks' wait if it is the best account of the failure. Otherwise it is only a remark."""
    end = answer.end
    if not (end and end.ranks and end.failure) or answer.culprit or answer.outcome == "setup":
        return None
    return end.ranks if end.is_ranks_mistake or end.ranks.kind == TOGETHER else None


# What


def _what(answer: Answer) -> str:
    ending = answer.ending
    if answer.outcome == "setup" and answer.diagnosis:
        return answer.diagnosis.headline
    if answer.culprit:
        happened = what_happened(answer.culprit, answer.call_summary)
        if _cause_of_end(answer) == CAUGHT and answer.culprit.how in _RAISES:
            return f"{happened}. {answer.name} caught that, and went on"
        return happened
    if wait := leading_wait(answer):
        return ranks.wait_sentence(wait)
    if ending and ending.is_finding:
        ended = f"{answer.name} {ending.message}"
        return f"{answer.symptom.title}: {ended}" if answer.symptom else ended
    if answer.end and answer.end.exception:  # a watched block raised it
        return f"{answer.name} raised {answer.end.exception}"
    return _nothing_found(answer)


def _nothing_found(answer: Answer) -> str:
    if not (answer.call_summary.judged or answer.unseen):
        return "Nothing could be checked" + (
            "" if answer.call_summary.calls else ": no torch operator was called"
        )
    if answer.gaps:
        return f"The check is incomplete: {'; '.join(answer.gaps)}. Nothing serious was found in the rest"
    text = "Nothing serious was found"
    if answer.ending:
        text += f". {answer.name} {answer.ending.message.rstrip('.')}"
    if minor := sum(result.is_minor for result in answer.call_summary.results):
        text += f"; {count(minor, 'distinct call')} had minor rounding errors"
    return text


# Where


def _where(answer: Answer) -> str:
    if answer.culprit and (found := findings_of(answer)) and found.lines:
        return compiled_place(found, answer.culprit)
    if answer.culprit and (site := call_site(answer.culprit, private=True)):
        return capitalised(site) if answer.culprit.node else site
    if (wait := leading_wait(answer)) and (place := ranks.wait_place(wait)):
        return place
    if answer.end and answer.end.kernel and answer.end.kernel.name:
        return f"In the GPU kernel {short_kernel_name(answer.end.kernel.name)}"
    if _cause_of_end(answer) == USAGE:
        return "In its command line"
    if answer.ending and (line := _innermost_own_line(answer.ending.log)):
        return f"{line}, outside any one operator"
    return "Nowhere" if answer.outcome == "healthy" else "Not in any one call that was seen"


def _innermost_own_line(log: str) -> str:
    """Return the program's own innermost line in a traceback, as `train.py:12`, or nothing."""
    if "Current thread" in log:  # the one that crashed
        log = log[log.rfind("Current thread") :]
    frames = [(path, line) for path, line in _FRAME.findall(log) if not _LIBRARY_FILE.search(path)]
    if not frames:
        return ""
    # A crash and a hang list the innermost frame first.
    path, line = frames[0] if "most recent call first" in log else frames[-1]
    file_name = re.split(r"[/\\]", path)[-1]
    return f"{path}, line {line}" if path.startswith("cell ") else f"{file_name}:{line}"


# Whose fault


def _whose_fault(answer: Answer) -> str:
    if answer.outcome == "kernel":
        return _kernels_owner(answer)
    if answer.outcome == "unknown":
        return _why_nobody_is_blamed(answer)
    if answer.outcome == "slow":
        slowest = answer.call_summary.times[0]
        if slowest.first_s > slowest.later_s and answer.machine.kind != "cpu":
            return "The GPU's libraries load, compile or search kernels for each new shape"
        return "Nobody's, unless a change makes it faster: its results are not in doubt"
    if answer.outcome == "setup" and answer.builds and answer.builds.change:
        return "The installed packages': the same program works with others"
    if answer.end and answer.end.is_bad_start:
        return "Nobody's: it was not given what it needs"
    return _BLAME_BY_FAILURE.get(_how(answer)) or _BLAME_BY_OUTCOME[answer.outcome]


def _kernels_owner(answer: Answer) -> str:
    culprit, fault = answer.culprit, answer.fault
    if found := findings_of(answer):
        return compiled_blame(found)
    if culprit and culprit.work == TRITON:
        return triton_blame(culprit)
    if culprit and culprit.work == CUSTOM:
        whose = "Your program's" if culprit.owner == PROGRAM else f"That of the package {culprit.owner}"
        return f"{whose}, not PyTorch's: it defines {'::'.join(culprit.op.split('.')[:2])}"
    if culprit and culprit.owner:
        return f"Whoever wrote {culprit.op.removesuffix('.default')}: it is no operator of PyTorch's"
    vendor = _VENDORS.get(answer.machine.kind, "PyTorch's")
    text = f"{vendor}, not your program's"
    if fault and fault.alone:
        known = f", and is {fault.alone.known}" if fault.alone.known else ""
        return f"{text}. The call fails by itself too{known}"
    was_run_alone = fault and _how(answer) != "compile" and not (answer.stopped or fault.run.gpu_risk)
    return f"{text}. The call did not fail again by itself" if was_run_alone else text


def _why_nobody_is_blamed(answer: Answer) -> str:
    ending, unseen_kernels = answer.ending, answer.call_summary.unseen_kernels
    if not answer.failed:
        return "Not known, since not everything was checked"
    if answer.culprit and answer.culprit.how == "parts":
        return layers.who_parted(answer.culprit)
    if leading_wait(answer):
        return "Not known. No rank skipped it, so suspect the communication library, or the ranks' link"
    if unseen_kernels:
        return f"Not known. It may come from work that was not judged: {'; '.join(unseen_kernels)}"
    if _how(answer) in ("crash", "timeout", "error"):
        return "Not known. That call was running, but nothing shows that it is at fault"
    if ending and (gpu_fault_in(ending.log) or DEVICE_ERROR.search(ending.message)):
        return "A fault on the GPU, outside any call that was seen: the driver's, or an earlier kernel's"
    return f"Not known. Ruled out: {_ruled_out(answer)}"


def _ruled_out(answer: Answer) -> str:
    causes = []
    if judged := answer.call_summary.judged:
        causes.append(f"wrong numbers in {count(judged, 'distinct call')}")
        if not answer.culprit:
            causes.append("NaN")
    if answer.ending and answer.ending.log and not answer.diagnosis:
        causes.append("the known faults of installations")
    if answer.switches and answer.switches.failed:
        causes.append(f"{count(len(answer.switches.failed), 'setting')} of the switches")
    return join_words(causes, "and") if causes else "nothing"


# What to do


def _what_to_do(answer: Answer, starts_fixed_py: str, keeping: str) -> str:
    fix = answer.workaround
    if not fix:
        advice = _one_line(_advice_without_fix(answer))
        if answer.build_offer:
            advice += f" With {spell_option('builds', True)}, rocmlab tries another build beside yours."
        return advice
    doubt = "" if fix.proven else "Not proven, but try this. "
    change = " ".join(fix.change.split())  # but the command's own spaces must stay
    way = f"{starts_fixed_py} runs your program that way" if starts_fixed_py else "The lines are below"
    return f"{doubt}{change}. {keeping or f'{way}.'}"


def _advice_without_fix(answer: Answer) -> str:
    if answer.halted:
        return answer.halted
    if answer.outcome == "setup" and answer.diagnosis and answer.diagnosis.findings[0].fixes:
        return answer.diagnosis.findings[0].fixes[0].text
    if not answer.failed and answer.outcome in ("healthy", "unknown"):
        return _how_to_close_gaps(answer)
    if answer.ending is None:
        return "Put the code in a script, and `rocmlab.investigate` looks for a workaround and proves it"
    if answer.missing_file_hint and answer.outcome == "script":
        return answer.missing_file_hint
    if answer.end and answer.end.is_bad_start:
        if _cause_of_end(answer) != USAGE:
            return PIPE_ANSWERS
        where = f"with {spell_option('args')}" if is_in_notebook() else "after --"
        return f"Give it its arguments {where}. Its usage message is below"
    if answer.end and answer.end.is_ranks_mistake and not answer.culprit:
        return ranks.wait_advice(answer.end.ranks)
    if answer.stopped:
        return "It was stopped before a workaround was proven"
    if answer.culprit and "fault" in answer.culprit.facts and answer.culprit.work == TRITON:
        return triton_advice(answer.culprit)
    if answer.culprit and answer.culprit.owner and answer.outcome == "kernel":
        return "Check that kernel and what it is given, or report it to its authors"
    if answer.culprit and answer.culprit.how == "parts":
        return layers.advice_on_parting(answer.culprit)
    if answer.outcome != "unknown" and _how(answer) in _ADVICE_BY_FAILURE:
        return _ADVICE_BY_FAILURE[_how(answer)]
    return _ADVICE_BY_OUTCOME.get(
        answer.outcome, f"Run {spell_command('doctor')}, and read the program's own output"
    )


def _how_to_close_gaps(answer: Answer) -> str:
    """Return what to do about an answer that has found nothing."""
    if answer.unseen:
        return "If its result is wrong, look first at the work that was not judged"
    if UNASKED_GAP in answer.gaps:
        return "Investigate it again, and make it do what failed once it is up"
    if answer.stopped or CUT_GAP in answer.gaps:
        return "Let it run to its end, with arguments that make it short"
    return layers.advice_if_still_wrong(answer.compared)


# Checked


def _checked(answer: Answer) -> str:
    calls, coverage = answer.call_summary, answer.coverage
    sentences = []
    if fix := answer.workaround:
        sentences.append(f"The fix is proven. {fix.evidence}" if fix.proven else fix.evidence)
    judged = f"{calls.judged:,} of {count(len(calls.results), 'distinct call')} judged"
    has_repeats = any(result.details["count"] > 1 for result in calls.results)
    if has_repeats and coverage["calls_judged"] < calls.calls:
        judged += (
            f", sampled: {coverage['calls_judged']:,} of all {calls.calls:,} calls. "
            "The other repeats were only searched for NaN"
        )
    sentences.append(judged)
    if other_runs := layers.compared_with(answer.compared):
        sentences.append(other_runs)
    if coverage["in_part"]:
        sentences.append(
            f"Of {count(coverage['in_part'], 'distinct call')}, only a part of the output was judged"
        )
    if answer.unseen and answer.failed:  # otherwise the first line says so
        sentences.append(f"Not judged: {'; '.join(answer.unseen)}")
    return " ".join(map(as_sentence, sentences))
