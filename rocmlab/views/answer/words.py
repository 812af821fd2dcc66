"""The five lines that lead an answer, in a hobbyist's words, and the remarks that follow them."""

from __future__ import annotations

import re

from rocmlab.investigation.investigate.answer import CUT_GAP, UNASKED_GAP, Answer
from rocmlab.investigation.program.ending import CAUGHT, USAGE
from rocmlab.investigation.program.printed import gpu_fault_in
from rocmlab.investigation.program.results import PIPE_ANSWERS
from rocmlab.investigation.recording.call_summary import Seen, Time
from rocmlab.investigation.recording.culprits import Culprit, Growth
from rocmlab.model.errors import DEVICE_ERROR
from rocmlab.model.machine import Machine
from rocmlab.model.result import IN_SEARCH, leading
from rocmlab.model.words import command, in_notebook, listed, option
from rocmlab.ops import operators
from rocmlab.views.summary import LONG_SEARCH, count, micros, sentence

LABELS = ("What", "Where", "Whose fault", "What to do", "Checked")
CUT = "What the program would have done later was not checked."
_RAISES = ("error", "misuse", "memory")
MOST_OPS = 6  # named for one reason
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_NOT_OWN = re.compile(r"-packages|sitecustomize|^<|[Ll]ib.python|\\Lib\\")


def op_name(op: str) -> str:
    """A named operator by the start of its title."""
    named = operators().get(op)
    title = re.split("[,:]", named.title)[0] if named else op
    return title if title[1:2].isupper() else title[0].lower() + title[1:]


def _capital(text: str) -> str:
    return text if re.match(r"\w+\.\w", text) else text[:1].upper() + text[1:]


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def seconds(value: float) -> str:
    return micros(value * 1e6)


def _subject(culprit: Culprit) -> str:
    if culprit.owner:
        kind = {"triton": "the Triton kernel", "extension": "the extension's function"}.get(culprit.owner)
        return (
            f"{kind} {culprit.op}" if kind else f"the custom operator {'::'.join(culprit.op.split('.')[:2])}"
        )
    dtype = culprit.result.case.get("dtype") if culprit.result else ""
    name = op_name(culprit.op) + (f" in {dtype}" if dtype and culprit.how not in ("slow", "misuse") else "")
    return f"the backward pass of {name}" if culprit.backward else name


def _spoilt(growth: Growth | None) -> str:
    return "NaN" if growth and growth.nan else "infinity"


def _wrong(culprit: Culprit) -> str:
    if culprit.growth:
        return f"gives {_spoilt(culprit.growth)}, though the right answer is an ordinary number"
    check = leading(culprit.result.checks) if culprit.result and culprit.result.checks else None
    return "gives wrong numbers" + (
        f", such as {_rounded(check.note)}" if check and " where " in check.note else ""
    )


def _rounded(note: str) -> str:
    """To four digits, if those show the difference."""
    short = re.sub(r"-?\d+\.\d+(e[-+]\d+)?", lambda found: f"{float(found[0]):.4g}", note)
    return short if len(set(short.split()[:3:2])) == 2 else note


def _slow(top: Time, times: list[Time]) -> str:
    whole = sum(one.total_s for one in times) or 1
    text = f"takes {top.total_s / whole:.0%} of the time in operators, {seconds(top.total_s)}"
    if top.first_s > top.later_s:
        shapes = count(top.shapes, "shape")
        return f"{text}; {seconds(top.first_s)} of that is the first call of each of {shapes}"
    return f"{text} in {count(top.calls, 'call')}"


def happening(culprit: Culprit, seen: Seen) -> str:
    """A sentence without its full stop."""
    growth, said = culprit.growth or Growth(), culprit.message
    if culprit.how == "compile":
        return "It fails when torch.compile compiles it, and works when it does not"
    if culprit.how == "slow":
        return _capital(f"{_subject(culprit)} {_slow(seen.times[0], seen.times)}")
    does = {
        "wrong": _wrong(culprit),
        "crash": f"crashes: {said}",
        "timeout": LONG_SEARCH if culprit.result and culprit.result.details.get(IN_SEARCH) else "hangs",
        "error": f"fails: {said}" if culprit.owner else f"fails on valid input: {said}",
        "misuse": f"was given input that it cannot take: {said}",
        "memory": f"ran out of memory: {said}",
        "overflow": f"overflows: the true value is {number(growth.true or 0)}, "
        f"and {growth.dtype} ends at {number(growth.limit or 0)}",
        "mathematics": f"gives {_spoilt(growth)}, and so does exact arithmetic, as in 0 / 0 or log(0)",
        "underflow": "divides by zero in the optimizer, whose state and eps underflow float16",
        "given": "was handed a NaN that no watched operator had made",
        "swallowed": "took in a NaN and returned ordinary numbers, which mean nothing",
    }.get(culprit.how, f"gave the first {_spoilt(growth)}, and that call could not be judged")
    return _capital(f"{_subject(culprit)} {does}")


def place(culprit: Culprit) -> str:
    site = culprit.site
    named = f"layer {site.module}" if site.module.isdigit() else f"the layer {site.module}"
    layer = f"{named} ({site.kind})" if site.module else site.kind and f"the model {site.kind}"
    parts = [", in ".join(filter(None, (site.line, layer)))]
    parts += [f"reached from {site.own_line}"] if site.own_line not in ("", site.line) else []
    parts += [f"on rank {culprit.rank}"] if culprit.rank else []
    parts += [f"in call {culprit.repeat:,} of this shape"] if culprit.repeat > 1 else []
    return ", ".join(filter(None, parts))


def _cause(answer: Answer) -> str:
    return answer.end.cause if answer.end else ""


def _what(answer: Answer) -> str:
    ending = answer.ending
    if answer.outcome == "setup" and answer.diagnosis:
        return answer.diagnosis.headline
    if answer.culprit:
        said = happening(answer.culprit, answer.seen)
        return (
            f"{said}. {answer.name} caught that, and went on"
            if _cause(answer) == CAUGHT and answer.culprit.how in _RAISES
            else said
        )
    if ending and ending.is_finding:
        return (f"{answer.symptom.title}: " if answer.symptom else "") + f"{answer.name} {ending.message}"
    if answer.end and answer.end.exception:  # of a watched block
        return f"{answer.name} raised {answer.end.exception}"
    if not (answer.seen.judged or answer.unseen):
        return "Nothing could be checked" + ("" if answer.seen.calls else ": no torch operator was called")
    if answer.gaps:
        return f"The check is incomplete: {'; '.join(answer.gaps)}. Nothing serious was found in the rest"
    minor = sum(result.is_minor for result in answer.seen.results)
    text = "Nothing serious was found" + (f". {answer.name} {ending.message.rstrip('.')}" if ending else "")
    return text + (f"; {count(minor, 'distinct call')} had minor rounding errors" if minor else "")


def _where(answer: Answer) -> str:
    if answer.culprit and (text := place(answer.culprit)):
        return text
    if _cause(answer) == USAGE:
        return "In its command line"
    log = answer.ending.log if answer.ending else ""
    log = log[log.rfind("Current thread") :] if "Current thread" in log else log  # the one that crashed
    frames = [
        (re.split(r"[/\\]", path)[-1], line)
        for path, line in _FRAME.findall(log)
        if not _NOT_OWN.search(path)
    ]
    if frames:  # a crash and a hang list the innermost first
        return ":".join(frames[0 if "most recent call first" in log else -1]) + ", outside any one operator"
    return "Nowhere" if answer.outcome == "healthy" else "Not in any one call that was seen"


def _vendor(machine: Machine) -> str:
    return {"rocm": "PyTorch's or ROCm's", "cuda": "PyTorch's or CUDA's"}.get(machine.kind, "PyTorch's")


def _kernels_owner(answer: Answer) -> str:
    culprit, fault = answer.culprit, answer.fault
    if culprit and culprit.owner:
        return f"Whoever wrote {culprit.op.removesuffix('.default')}: it is no operator of PyTorch's"
    text = f"{_vendor(answer.machine)}, not your program's"
    if fault and fault.alone:
        return f"{text}. The call fails by itself too" + (
            f", and is {fault.alone.known}" if fault.alone.known else ""
        )
    repeated = fault and culprit and culprit.how != "compile" and not (answer.stopped or fault.run.gpu_risk)
    return text + (". The call did not fail again by itself" if repeated else "")


def _doubt(answer: Answer) -> str:
    """Return why nobody is blamed."""
    culprit, ending, kernels = answer.culprit, answer.ending, answer.seen.unseen_kernels
    if not answer.failed:
        return "Not known, since not everything was checked"
    if kernels:
        return f"Not known. It may come from work that was not seen: {'; '.join(kernels)}"
    if culprit and culprit.how in ("crash", "timeout", "error"):
        return "Not known. That call was running, but nothing shows that it is at fault"
    if ending and (gpu_fault_in(ending.log) or DEVICE_ERROR.search(ending.message)):
        return "A fault on the GPU, outside any call that was seen: the driver's, or an earlier kernel's"
    return f"Not known. Ruled out: {_ruled_out(answer)}"


def _whose(answer: Answer) -> str:
    how = answer.culprit.how if answer.culprit else ""
    if answer.outcome == "kernel":
        return _kernels_owner(answer)
    if answer.outcome == "unknown":
        return _doubt(answer)
    if answer.outcome == "slow":
        top = answer.seen.times[0]
        searches = top.first_s > top.later_s and answer.machine.kind != "cpu"
        return (
            "The GPU's libraries load, compile or search kernels for each new shape"
            if searches
            else "Nobody's, unless a change makes it faster: its results are not in doubt"
        )
    if answer.end and answer.end.is_bad_start:
        return "Nobody's: it was not given what it needs"
    return {
        "overflow": "The dtype's: it was computed right, but the model's values are too large for it",
        "underflow": "The dtype's: it was computed right, but squared gradients are too small for float16",
        "mathematics": "The model's or the data's: any GPU would give this",
        "given": "The data's or the checkpoint's, or memory that was never written",
        "swallowed": "The data's or the checkpoint's. torch gave no sign of it",
        "memory": "The program needs more memory than was free",
    }.get(how) or {
        "healthy": "Nobody's",
        "script": "The program's own, not the GPU's",
        "setup": "The installation's, not your program's",
    }[answer.outcome]


def _ruled_out(answer: Answer) -> str:
    seen, found = answer.seen, answer.switches
    parts = [f"wrong numbers in {count(seen.judged, 'distinct call')}"] if seen.judged else []
    parts += ["NaN"] if seen.judged and not answer.culprit else []
    parts += (
        ["the known faults of installations"]
        if answer.ending and answer.ending.log and not answer.diagnosis
        else []
    )
    parts += [count(len(found.failed), "setting") + " of the switches"] if found and found.failed else []
    return listed(parts, "and") if parts else "nothing"


def _to_do_unfailed(answer: Answer) -> str:
    """Return what closes the gaps of an answer that has found nothing."""
    if answer.unseen:
        return "If its result is wrong, look first at the work that was not seen"
    if UNASKED_GAP in answer.gaps:
        return "Investigate it again, and make it do what failed before you stop it"
    if answer.stopped or CUT_GAP in answer.gaps:
        return "Let it run to its end, with arguments that make it short"
    return "Nothing. If the result is still wrong, look at the model, its data and what was left out"


def _to_do(answer: Answer, fixed: str) -> str:
    fix, how = answer.workaround, answer.culprit.how if answer.culprit else ""
    if fix:
        way = f"{fixed} runs your program that way" if fixed else "The lines are below"
        return f"{fix.change}. {way}" if fix.proven else f"Not proven, but try this. {fix.change}. {way}"
    if answer.halted:
        return answer.halted
    if answer.outcome == "setup" and answer.diagnosis and answer.diagnosis.findings[0].fixes:
        return answer.diagnosis.findings[0].fixes[0].text
    if not answer.failed and answer.outcome in ("healthy", "unknown"):
        return _to_do_unfailed(answer)
    if answer.ending is None:
        return "Put the code in a script, and `rocmlab.investigate` looks for a workaround and proves it"
    if answer.missing and answer.outcome == "script":
        return answer.missing
    if answer.end and answer.end.is_bad_start:
        where = f"with {option('args')}" if in_notebook() else "after --"
        return (
            f"Give it its arguments {where}. Its usage message is below"
            if _cause(answer) == USAGE
            else PIPE_ANSWERS
        )
    if answer.stopped:
        return "It was stopped before a workaround was proven"
    if answer.culprit and answer.culprit.owner and answer.outcome == "kernel":
        return "Check that kernel and what it is given, or report it to its authors"
    advice = {
        "overflow": "Use bfloat16 or float32 for this model, or scale its values down",
        "underflow": "Keep the weights and the optimizer's state in float32, and use autocast for speed",
        "mathematics": "Guard that operation, with an epsilon or a clamp, or lower the learning rate",
        "given": "Look for NaN in the data and in the checkpoint",
        "swallowed": "Look for NaN in what that call is given",
        "memory": "Use a smaller batch, image or model, or close what else uses the GPU",
        "slow": "No change that was tried is faster and still right. Fewer shapes mean fewer first calls",
    }
    return (answer.outcome != "unknown" and advice.get(how)) or {
        "script": "Mend the program at that line",
        "kernel": "No workaround was proven. Try another build of torch, and report the fault",
    }.get(answer.outcome, f"Run {command('doctor')}, and read the program's own output")


def _checked(answer: Answer) -> str:
    seen, fix, told = answer.seen, answer.workaround, answer.coverage
    parts = [("The fix is proven. " if fix.proven else "") + fix.evidence] if fix else []
    parts.append(f"{seen.judged:,} of {count(len(seen.results), 'distinct call')} judged")
    if told["calls_judged"] < seen.calls and any(result.details["count"] > 1 for result in seen.results):
        parts[-1] += (
            f", sampled: {told['calls_judged']:,} of all {seen.calls:,} calls. "
            "The other repeats were only searched for NaN"
        )
    if told["in_part"]:
        parts.append(f"Of {count(told['in_part'], 'distinct call')}, only a part of the output was judged")
    if answer.unseen and answer.failed:  # else the first line has it
        parts.append(f"Not seen: {'; '.join(answer.unseen)}")
    return " ".join(map(sentence, parts))


def five_lines(answer: Answer, fixed: str = "") -> list[tuple[str, str]]:
    """`fixed` names what starts the launcher, if one was written."""
    # A command's own spaces must stay.
    texts = (
        _what(answer),
        _where(answer),
        _whose(answer),
        _to_do(answer, "\0" if fixed else ""),
        _checked(answer),
    )
    return [
        (label, sentence(" ".join(text.split())).replace("\0", fixed)) for label, text in zip(LABELS, texts)
    ]


def growth_lines(culprit: Culprit | None) -> list[str]:
    growth = culprit.growth if culprit else None
    if not growth:
        return []
    trail = " > ".join(f"{name} {number(size)}" for name, size in growth.trail[-6:])
    history = " > ".join(map(number, growth.history[-8:]))
    return [
        *([f"The largest values on the way there: {trail}."] if trail else []),
        *([f"Its own last outputs: {history} > {_spoilt(growth)}."] if history else []),
    ]


def remarks(answer: Answer) -> list[str]:
    lines = growth_lines(answer.culprit)
    for fault in answer.faults:
        if fault.culprit is not answer.culprit:
            mended = f" Mended: {fault.change.words}." if fault.change and fault.is_mended else ""
            lines.append(
                f"Another fault, at {place(fault.culprit)}. {happening(fault.culprit, fault.run.seen)}."
                + mended
            )
        if fault.change and fault.change.cost:
            name, times = op_name(fault.culprit.op), float(f"{fault.change.cost:.2g}")
            long = "about as long" if times == 1 else f"{times:g} times as long"
            lines.append(f"With the workaround, {name} takes {long}.")
        if fault.failed:
            lines.append(f"The program was also run, in vain, with: {'; '.join(fault.failed)}.")
        if fault.untested:
            lines.append(
                f"Not tested, since no run with it came as far as the fault: {'; '.join(fault.untested)}."
            )
        if fault.faded:
            lines.append("Nothing can be proven: the unchanged program has stopped failing.")
    for call in answer.harmless:
        lines.append(
            f"{_capital(_spoilt(call.growth))} arose at {place(call)}, but was not seen to reach a result."
        )
    named = {fault.culprit.op for fault in answer.faults} | {answer.culprit and answer.culprit.op}
    if others := [
        r.details["op"] for r in answer.seen.results if r.is_serious and r.details["op"] not in named
    ]:
        lines.append(f"Also wrong in that run: {listed(map(op_name, others), 'and')}.")
    lines += [answer.missing] if answer.missing and answer.outcome != "script" else []
    lines += [answer.halted] if answer.halted and answer.workaround else []
    lines += [CUT] if CUT_GAP in answer.gaps else []
    lines += ["The investigation was stopped before its end."] if answer.stopped else []
    return [*lines, *answer.notes]


def coverage_lines(seen: Seen) -> list[str]:
    told = seen.coverage
    processes = f" in {seen.processes} processes" if seen.processes > 1 else ""
    part = f" {count(told['in_part'], 'large one')} had only slices judged." if told["in_part"] else ""
    lines = [
        f"{count(seen.calls, 'call')}{processes} were watched, and {told['calls_judged']:,} of them "
        f"judged. That covers {told['floating_judged']:,} of {told['floating']:,} distinct floating-point "
        f"calls.{part}"
    ]
    for reason, ops in seen.reasons.items():
        names = [op.removeprefix("aten.").removesuffix(".default") for op, _ in ops.most_common()]
        more = ", ..." if names[MOST_OPS:] else ""
        lines.append(f"Not judged, {ops.total():,}: {reason} ({', '.join(names[:MOST_OPS])}{more}).")
    return lines
