"""The source of a repro script: the lines that a worker runs, and the judge's budgets as numbers."""

from __future__ import annotations

import glob
import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable

from rocmlab.engine.pool import TIMEOUT_S
from rocmlab.knowledge.variables import ignored, lookup
from rocmlab.model.call import ITEM_BYTES, Call, is_floating
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Result, leading
from rocmlab.ops import operator, saved
from rocmlab.ops.core import lines
from rocmlab.ops.core.source import assignments, indented, literal, printed, wrapped
from rocmlab.privacy.patterns import SECRET
from rocmlab.privacy.redact import STAND_INS, Redactor

WRONG = "WRONG:"  # how a script's complaint begins
DIED = "CRASH: the process ended with status"
LONGEST_S = 86400  # a timeout may be infinite, which faulthandler refuses
MOST_THREADS = 1024  # a run file can claim any number
LOOSE = 0.1  # of the largest true value, where a stored result gives no budget
_MODULES = (
    *("contextlib", "faulthandler", "glob", "io", "json", "math", "os", "pathlib", "pickletools"),
    *("re", "subprocess", "sys", "zipfile"),
)
_STAND_IN = re.compile("|".join((*STAND_INS.values(), SECRET)))  # for what the redaction takes out
_TITLES = {
    "wrong": "gives a wrong result",
    "error": "raises an error",
    "crash": "crashes the process",
    "timeout": "does not finish",
    "unsupported": "is refused by this build",
    "pass": "checked against float64",
}


@dataclass(frozen=True)
class _Test:
    body: list[str]  # calls the operator, and checks what it returns
    before: list[str] = field(default_factory=list)
    functions: Sequence[Callable[..., Any]] = ()  # of the judge's, to print


def _number(value: float) -> str:
    return literal(float(f"{value:.6g}"))


def _require(condition: str, complaint: str) -> list[str]:
    prefix = "f" if "{" in complaint else ""
    return [f"if not {condition}:", f'    raise SystemExit({prefix}"{WRONG} {complaint}")']


def _called(case: Case, call: Call, gpu: bool) -> list[str]:
    called = [
        *lines.statements(call, lines.tested(call)),
        *(["torch.cuda.synchronize(device)"] if gpu else []),
    ]
    refusal = operator(case.op).refusal
    if not (refusal and (case.get("values") == "nan" or call.saved)):
        return called
    return [
        "try:",
        *indented(called),
        "except RuntimeError as error:",
        f"    if input.isfinite().all() or not re.search({refusal!r}, str(error)):",
        "        raise",
        "    raise SystemExit(0) from None  # refusing a NaN is right",
    ]


def _measured(check: Check, measure: Callable[..., Any], called: list[str]) -> _Test:
    budget = _number(check.budget or 0)
    given = ", ".join(budget if name == "budget" else name for name in inspect.signature(measure).parameters)
    if not check.budget:
        test = _require(f"{measure.__name__}({given}) == 0", f"the check of {check.name} fails")
    else:
        complaint = _require(f"error <= {budget}", f"{check.name} is off by {{error:.2g}}")
        test = [f"error = {measure.__name__}({given}).max()", *complaint]
    return _Test([*called, *test], functions=[measure])


def _got(call: Call) -> str:
    return wrapped(f"got = run({', '.join((lines.tested(call), *call.used))})")


def _formed(check: Check, call: Call) -> _Test:
    dtype, *shape = check.form or ("",)
    if dtype not in ITEM_BYTES or not all(isinstance(size, int) for size in shape):
        raise LabError("the finding names a form that no tensor has")
    if not check.name.startswith("grad_"):  # a backward pass would refuse to start
        call = replace(call, tensors={name: spec for name, spec in call.tensors.items() if name != "grad"})
    right = f"(torch.is_tensor(seen) and seen.shape == {tuple(shape)} and seen.dtype == torch.{dtype})"
    body = [
        _got(call),
        f"seen = got.get({check.name!r})",
        *_require(right, f"{check.name} has the wrong shape or dtype"),
    ]
    return _Test(body, ["", *lines.run(call), ""])


def _ceiling(check: Check) -> float | None:
    """A result from an older release has only its worst element's figures; this lies midway between them."""
    if check.ceiling or check.at is not None or not check.budget:
        return check.ceiling
    return None if check.passed or not check.error else math.sqrt(check.budget * check.error)


def _everywhere(first: Check, ceilings: dict[str, float | None]) -> list[str]:
    table = ", ".join(f"{name}={_number(value) if value else None}" for name, value in ceilings.items())
    anywhere = (
        "rounding" if all(ceilings.values()) else f"(rounding or {LOOSE} * true.nan_to_num(0).abs().max())"
    )
    there = []
    if first.at is not None and first.budget:
        place = ", ".join(map(str, first.at)) or "()"
        there = [f"allowed[{place}] = {_number(first.budget)}  # the worst one's own"]
        there = [f"if name == {first.name!r}:", *indented(there)] if len(ceilings) > 1 else there
    loop = [
        "seen, true, limits = got[name].detach().cpu(), truth[name].detach(), torch.finfo(got[name].dtype)",
        f"error, allowed = (seen - true).abs(), {anywhere} + limits.eps * true.abs()",
        *there,
        "over = (error / allowed).where(seen.isfinite() | (true.abs() + allowed <= limits.max), 0)",
        *_require("over.max() <= 1", "{name} is off by {error.flatten()[over.argmax()]:.2g}"),
    ]
    return [wrapped(f"for name, rounding in dict({table}).items():"), *indented(loop)]


def _at_one_element(check: Check) -> list[str]:
    place = f"[{check.name!r}][{literal(check.at)}].detach().cpu()"
    close = f"torch.isclose(seen.to(true), true, 0, {_number(check.budget or 0)}, equal_nan=True)"
    complaint = f"{check.name} is off by {{abs(seen.item() - true.item()):.2g}}"
    return [f"seen, true = got{place}, truth{place}", *_require(close, complaint)]


def _exactly(check: Check) -> list[str]:
    pair = f"seen, true = got[{check.name!r}].detach().cpu(), truth[{check.name!r}].detach()"
    return [pair, *_require("torch.allclose(seen, true.to(seen), 0, 0, True)", f"{check.name} differs")]


def _compared(first: Check, checks: Sequence[Check], call: Call) -> _Test:
    """Every element against the largest budget of its output, and the worst one against its own."""
    others = {check.name: ceiling for check in checks if (ceiling := _ceiling(check))}
    ceilings = {first.name: _ceiling(first), **others}
    if first.at is not None and not first.ceiling:
        test = _at_one_element(first)
    elif first.passed and not first.budget:  # whole numbers, or none that is finite
        test = _exactly(first)
    else:
        test = _everywhere(first, ceilings)
    wide = "torch.float64"
    if not all(is_floating(spec.dtype) and "complex" not in spec.dtype for spec in call.used.values()):
        wide = "torch.cdouble if t.is_complex() else torch.double if t.is_floating_point() else t.dtype"
    copy = f't.detach().to("cpu", {wide}, copy=True).contiguous()'
    copy += ".requires_grad_(t.requires_grad)" if call.leaves else ""
    names, (truth, functions) = ", ".join(call.used), lines.truth(call)
    before = [
        "",
        *lines.run(call),
        "",
        f"tensors = [{names}]",
        f"copies = [{copy} for t in tensors]",
        f"truth = run({truth}, *copies)  # in float64, on the CPU",
    ]
    return _Test([f"got = run({lines.tested(call)}, *tensors)", *test], before, functions)


def _test(result: Result, call: Call, gpu: bool) -> _Test:
    """A check's name enters the source only once it has matched one of the operator's own."""
    called, measures = _called(result.case, call, gpu), operator(result.case.op).measures
    checks = [check for check in result.checks if check.name != "refuses_nan"]
    if not checks or result.verdict not in ("wrong", "pass"):
        return _Test(called)
    first = leading(checks)
    if first.name in measures and not first.form:
        return _measured(first, measures[first.name], called)
    own = [c for c in checks if c.name in call.results or re.fullmatch(r"output_\d+", c.name, re.ASCII)]
    if first not in own:
        raise LabError(f"the finding names a check that this {result.case.op} case does not have")
    return _formed(first, call) if first.form else _compared(first, own, call)


def _shareable(text: str) -> str:
    """Return the source of a path or a variable's value, without its user's name. `~` is their home again."""
    hidden = Redactor()(text)
    return (
        f"os.path.expanduser({literal(hidden)})"
        if hidden.startswith("~") and hidden != text
        else literal(hidden)
    )


def _shareable_place(path: str) -> str:
    """Return the source of a list's entries for a path.

    A name in it, as in /scratch/NAME, becomes a wildcard.
    """
    hidden = Redactor()(path)
    if hidden == path or not _STAND_IN.search(hidden):
        return _shareable(path)
    return f"*glob.glob(os.path.expanduser({literal(_STAND_IN.sub('*', glob.escape(hidden)))}))"


def saved_places(path: str, only_beside: bool = False) -> str:
    """Return the source of the places where a script looks for its tensors, the first beside itself."""
    file, beside = Path(path), f"pathlib.Path(sys.argv[0]).parent / {literal(Path(path).name)}"
    nearby = file.relative_to(Path.cwd()).as_posix() if file.is_relative_to(Path.cwd()) else path
    others = () if only_beside else dict.fromkeys(map(_shareable_place, (path, nearby)))
    return f"[{', '.join((beside, *others))}]"


def _loading(path: str) -> list[str]:
    return [
        f"places = {saved_places(path)}",
        "try:",
        f"    saved = {saved.reader(path).__name__}(str(next(filter(os.path.exists, places), places[0])))",
        "except Exception as error:",
        '    print("This script cannot load its saved tensors:", error)',
        "    raise SystemExit(2) from None",
    ]


def _set_up(call: Call, gpu: bool) -> list[str]:
    return [
        *map(lines.assignment, lines.settings(call, gpu)),
        *(_loading(call.saved) if call.saved else []),
        *lines.inputs(call),
    ]


def _earlier(number: int, call: Call, gpu: bool) -> list[str]:
    """It leaves torch's settings as it found them, as a case in a worker does."""
    body, settings = (
        [*_set_up(call, gpu), *lines.statements(call, lines.tested(call))],
        lines.settings(call, gpu),
    )
    if settings:
        undo = [lines.assignment(setting, f"before[{at}]") for at, setting in enumerate(settings)]
        reads = ", ".join(setting.read for setting in settings)
        body = [f"before = [{reads}]", "try:", *indented(body), "finally:", *indented(undo)]
    head = f"def earlier_{number}():  # the fault needs this to have run first"
    return [
        "",
        head,
        *indented(body),
        "",
        "with contextlib.suppress(RuntimeError):",
        f"    earlier_{number}()",
        "",
    ]


def _repeated(test: _Test, result: Result, call: Call, times: int) -> list[str]:
    if times == 1:
        return test.body
    checked = {check.name for check in result.checks}
    loop, written = f"for _ in range({times}):", [name for name in call.written if name in checked]
    if not written:
        return [loop, *indented(test.body)]
    keep = f"before = {', '.join(f'{name}.detach().clone()' for name in written)}"
    restore = f"{', '.join(f'{name}.data[...]' for name in written)} = before"
    return [keep, loop, *indented([restore, *test.body])]


def _variables(case: Case, machine: Machine) -> Env:
    """The case's own, and the inherited ones that matter and would mean the same on another machine."""
    inherited = {
        name: value
        for name, value in machine.env.items()
        if name != "OMP_NUM_THREADS"  # the script sets the number itself
        and (known := lookup(name))
        and not (known.is_path or known.selects_device or ignored(name, machine, case.op))
    }
    return {**inherited, **case.env}


def _opening(machine: Machine, result: Result, body: str) -> list[str]:
    """Up to the import of torch, and the choice of the device."""
    gpu, text = machine.kind != "cpu", [assignments(_variables(result.case, machine), _shareable).rstrip()]
    if result.verdict == "crash":
        died = "status not in (0, 2)" if gpu or "SystemExit(2)" in body else "status"
        text += [
            'if "--child" not in sys.argv:  # a process cannot report its own crash',
            '    status = subprocess.call([sys.executable, "-X", "faulthandler", __file__, "--child"])',
            f'    sys.exit(f"{DIED} {{status}}" if {died} else status)',
        ]
    code = "\n".join((*text, body))
    imports = [f"import {name}" for name in _MODULES if re.search(rf"(?<![\w.'\"/\\]){name}\.[A-Za-z]", code)]
    needs_gpu = [
        "if not torch.cuda.is_available():",
        '    print("This script needs a GPU.")',
        "    raise SystemExit(2)",
    ]
    return [
        f"# {result.case.label(('op', 'shape', 'dtype', 'layout', 'mode'))} {_TITLES[result.verdict]}.",
        "# Exits with status 1 while the fault is there, and 0 once it is gone.",
        *([*imports, "", *text, ""] if imports else []),
        "import torch",
        "",
        *(needs_gpu if gpu else []),
        f"device = {literal(machine.device)}",
        f"torch.set_num_threads({max(1, min(MOST_THREADS, int(result.threads or machine.threads)))})",
    ]


def call_of(case: Case) -> Call:
    op = operator(case.op)
    if not op.listed:
        raise LabError(f"there is no script for {case.op}; run its case as one of the operator that it tests")
    return op.call_of(case)


def source(machine: Machine, result: Result, *, limit: float = TIMEOUT_S, repeats: int = 1) -> str:
    """`result`'s cases must have been validated. `limit` is how long a hang is waited for."""
    gpu, call, earlier = machine.kind != "cpu", call_of(result.case), [*map(call_of, result.depends_on)]
    test = _test(result, call, gpu)
    called = _repeated(test, result, call, result.case.get("calls", 1) * repeats)
    if result.verdict == "timeout":
        warm = "torch.ones(1, requires_grad=True).backward(torch.ones(1))  # the first one imports modules"
        alarm = (
            f"faulthandler.dump_traceback_later({min(limit, LONGEST_S):g}, exit=True)  # shows where it hangs"
        )
        called = [
            *([warm] if call.leaves else []),
            alarm,
            *called,
            "faulthandler.cancel_dump_traceback_later()",
        ]
    readers = [saved.reader(one.saved) for one in (*earlier, call) if one.saved]
    helpers = printed(*readers, *(helper for one in (*earlier, call) for helper in one.helpers))
    judge = [block for block in printed(*test.functions) if block not in helpers]
    parts = [
        *(f"\n{block}\n" for block in helpers),
        *(line for at, one in enumerate(earlier, 1) for line in _earlier(at, one, gpu)),
        *_set_up(call, gpu),
        *(f"\n{block}\n" for block in judge),
        *test.before,
        *called,
        'print("OK with torch", torch.__version__)',
    ]
    body = "\n".join(parts)
    return re.sub(r"\n{3,}", "\n\n", "\n".join((*_opening(machine, result, body), body))) + "\n"
