"""What an answer says of a faulty Triton kernel: whose fault it is, where it goes wrong, and what to do."""

from __future__ import annotations

from rocmlab.investigation.investigate.triton_search import TritonFindings
from rocmlab.investigation.investigate.work_search import WorkFindings
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.model import triton_faults as faults
from rocmlab.model.work_kinds import PROGRAM, TRITON

_COMPILERS = {"hip": "or its AMD backend's", "cuda": "or its NVIDIA backend's"}
_WHAT_HAPPENS = {
    faults.MISCOMPILED: "the wrong numbers are stored",
    faults.OVERFLOW: "a value overflows its dtype, though the result would fit",
    faults.LONG_SUM: "a long sum is kept in 16 bits",
    faults.STRAY_READ: "it {access}",
    faults.STRAY_WRITE: "it {access}",
    faults.FALSE_HINT: "it tells the compiler something that is untrue of these inputs",
    faults.NO_OTHER: "it loads with a mask and no `other`, and uses the lanes that this leaves undefined",
    faults.NO_BARRIER: "it meets what other threads of its program have stored, with no barrier between",
}
_ADVICE = {
    faults.MISCOMPILED: "Try another version of Triton, and report the kernel to Triton's authors",
    faults.OVERFLOW: "Compute {line} in float32, as with `.to(tl.float32)`, or scale its values down",
    faults.LONG_SUM: "Keep the sum of {line} in float32",
    faults.STRAY_READ: "Give the load at {line} a mask, or check the sizes and strides that it is given",
    faults.STRAY_WRITE: "Give the store at {line} a mask, or check the sizes and strides that it is given",
    faults.FALSE_HINT: "Take the hint out of {line}, or give the kernel inputs of which it is true",
    faults.NO_OTHER: "Give the load at {line} `other=0`. If that does not help, report it to Triton",
    faults.NO_BARRIER: "Put `tl.debug_barrier()` before {line}. If that does not help, report it to Triton",
}


def _author(culprit: Culprit) -> str:
    return "Your program's" if culprit.owner == PROGRAM else f"{culprit.owner or 'PyTorch'}'s"


def triton_blame(culprit: Culprit) -> str:
    """Return whose fault a Triton kernel's failure is."""
    facts, author = culprit.facts, _author(culprit)
    fault = facts.get("fault")
    if fault in faults.OF_SOURCE:
        return f"{author}: the kernel's source is wrong for these inputs, in Triton's interpreter too"
    if fault != faults.MISCOMPILED:
        return f"{author}, whose kernel it is, or else Triton's, which compiled it"
    compiler = " ".join(filter(None, (f"Triton {facts['triton']}'s", _COMPILERS.get(facts["backend"]))))
    innocent = "your program's" if culprit.owner == PROGRAM else author
    return f"{compiler}, not {innocent}: the kernel's source is right, and was compiled wrongly"


def triton_advice(culprit: Culprit) -> str:
    """Return what to do about a Triton kernel whose fault is known, and for which no change was found."""
    fault = culprit.facts["fault"]
    advice = _ADVICE[fault].format(line=culprit.facts["line"])
    is_theirs = culprit.owner != PROGRAM and fault != faults.MISCOMPILED
    return f"Report it to {culprit.owner or 'PyTorch'}. {advice}" if is_theirs else advice


def _script_remarks(found: WorkFindings | None) -> list[str]:
    if not isinstance(found, TritonFindings):
        return []
    if found.script:
        private = " It has your kernel's source, so report.html leaves it out." * found.script_is_private
        return [f"repro.py makes that one launch, on its real tensors, for Triton's authors.{private}"]
    return [f"There is no repro.py: {found.no_script}."] if found.no_script else []


def triton_remarks(culprit: Culprit, found: WorkFindings | None = None) -> list[str]:
    """Return where a Triton kernel is defined, the line at which it goes wrong, and what shows that."""
    facts = culprit.facts
    if culprit.work != TRITON or "fault" not in facts:
        return []
    happens = _WHAT_HAPPENS[facts["fault"]].format(access=facts["access"])
    settings = ", ".join(f"{name}={value}" for name, value in facts["settings"].items())
    launched = f", and was launched with {settings}" if settings else ""
    where = f"The kernel is defined at {facts['defined']}{launched}."
    return [f"{where} At {facts['line']} {happens}: {facts['text']}", *_script_remarks(found)]
