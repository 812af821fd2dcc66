"""The source of a repro script: the lines that a worker runs, and the judge's budgets as numbers."""

from __future__ import annotations

import glob
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable

from rocmlab.knowledge.variables import find_variable, why_variable_is_ignored
from rocmlab.model.call import ITEM_BYTES, Call, is_floating
from rocmlab.model.case import Case, Env
from rocmlab.model.defaults import TIMEOUT_S
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Result, leading_check
from rocmlab.ops import operator
from rocmlab.ops.core import lines
from rocmlab.ops.core.source import env_assignments, indented, literal, printed, wrap_line
from rocmlab.ops.core.tensor_files import reader_for
from rocmlab.privacy.patterns import SECRET
from rocmlab.privacy.redact import STAND_INS, Redactor

WRONG = "WRONG:"  # how a script's complaint begins
DIED = "CRASH: the process ended with status"
LONGEST_S = 86400  # a timeout may be infinite, which faulthandler refuses
MOST_THREADS = 1024  # a run file can claim any number
LOOSE = 0.1  # of the largest true value, where a check gives no budget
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
class _TestCode:
    """The part of a script that makes the call and tells whether the fault is there."""

    body: list[str]  # calls the operator, and checks what it returns
    before: list[str] = field(default_factory=list)
    functions: Sequence[Callable[..., Any]] = ()  # of the judge's, to print


def _number(value: float) -> str:
    """Return the source of a number, to six digits."""
    return literal(float(f"{value:.6g}"))


def _require(condition: str, complaint: str) -> list[str]:
    """Return the lines that end the script with `complaint` unless `condition` holds."""
    prefix = "f" if "{" in complaint else ""
    return [f"if not {condition}:", f'    raise SystemExit({prefix}"{WRONG} {complaint}")']


def _calling_lines(case: Case, call: Call, gpu: bool) -> list[str]:
    """Return the lines that only make the call.

    An operator's right refusal of a NaN ends the script with 0.
    """
    called = list(lines.statements(call, lines.tested_function(call)))
    if gpu:
        called.append("torch.cuda.synchronize(device)")
    refusal = operator(case.op).errors.nan_refusal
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


def _test_by_measure(check: Check, measure: Callable[..., Any], called: list[str]) -> _TestCode:
    """Return the test of a check that one of the judge's own functions measures, such as a residual."""
    budget = _number(check.budget or 0)
    arguments = ", ".join(
        budget if name == "budget" else name for name in inspect.signature(measure).parameters
    )
    if not check.budget:
        test = _require(f"{measure.__name__}({arguments}) == 0", f"the check of {check.name} fails")
    else:
        complaint = _require(f"error <= {budget}", f"{check.name} is off by {{error:.2g}}")
        test = [f"error = {measure.__name__}({arguments}).max()", *complaint]
    return _TestCode([*called, *test], functions=[measure])


def _run_line(call: Call) -> str:
    """Return the line that runs the call, and keeps its outputs as `got`."""
    return wrap_line(f"got = run({', '.join((lines.tested_function(call), *call.used))})")


def _test_of_form(check: Check, call: Call) -> _TestCode:
    """Return the test of an output's shape and dtype."""
    dtype, *shape = check.form or ("",)
    if dtype not in ITEM_BYTES or not all(isinstance(size, int) for size in shape):
        raise LabError("the finding names a form that no tensor has")
    if not check.name.startswith("grad_"):  # a backward pass would refuse to start
        call = replace(call, tensors={name: spec for name, spec in call.tensors.items() if name != "grad"})
    right = f"(torch.is_tensor(seen) and seen.shape == {tuple(shape)} and seen.dtype == torch.{dtype})"
    body = [
        _run_line(call),
        f"seen = got.get({check.name!r})",
        *_require(right, f"{check.name} has the wrong shape or dtype"),
    ]
    return _TestCode(body, ["", *lines.run_definition(call), ""])


def _every_element_lines(worst: Check, ceilings: dict[str, float | None]) -> list[str]:
    """Return the lines that hold each element to its output's ceiling, and the `worst` to its own budget."""
    table = ", ".join(f"{name}={_number(value) if value else None}" for name, value in ceilings.items())
    allowed = "rounding"
    if not all(ceilings.values()):
        allowed = f"(rounding or {LOOSE} * true.nan_to_num(0).abs().max())"
    own_budget = []
    if worst.at is not None and worst.budget:
        place = ", ".join(map(str, worst.at)) or "()"
        own_budget = [f"allowed[{place}] = {_number(worst.budget)}  # the worst one's own"]
        if len(ceilings) > 1:
            own_budget = [f"if name == {worst.name!r}:", *indented(own_budget)]
    loop = [
        "seen, true, limits = got[name].detach().cpu(), truth[name].detach(), torch.finfo(got[name].dtype)",
        f"error, allowed = (seen - true).abs(), {allowed} + limits.eps * true.abs()",
        *own_budget,
        "over = (error / allowed).where(seen.isfinite() | (true.abs() + allowed <= limits.max), 0)",
        *_require("over.max() <= 1", "{name} is off by {error.flatten()[over.argmax()]:.2g}"),
    ]
    return [wrap_line(f"for name, rounding in dict({table}).items():"), *indented(loop)]


def _one_element_lines(check: Check) -> list[str]:
    """Return the lines that hold only the check's worst element to its budget."""
    place = f"[{check.name!r}][{literal(check.at)}].detach().cpu()"
    close = f"torch.isclose(seen.to(true), true, 0, {_number(check.budget or 0)}, equal_nan=True)"
    complaint = f"{check.name} is off by {{abs(seen.item() - true.item()):.2g}}"
    return [f"seen, true = got{place}, truth{place}", *_require(close, complaint)]


def _exact_lines(check: Check) -> list[str]:
    """Return the lines that require an output to equal the true one."""
    pair = f"seen, true = got[{check.name!r}].detach().cpu(), truth[{check.name!r}].detach()"
    return [pair, *_require("torch.allclose(seen, true.to(seen), 0, 0, True)", f"{check.name} differs")]


def _test_against_float64(first: Check, checks: Sequence[Check], call: Call) -> _TestCode:
    """Return the test that compares the outputs with those of the same call in float64. `first` leads."""
    others = {check.name: check.ceiling for check in checks if check.ceiling}
    ceilings = {first.name: first.ceiling, **others}
    if first.at is not None and not first.ceiling:
        test = _one_element_lines(first)
    elif first.passed and not first.budget:  # whole numbers, or none that is finite
        test = _exact_lines(first)
    else:
        test = _every_element_lines(first, ceilings)
    wide = "torch.float64"
    if not all(is_floating(spec.dtype) and "complex" not in spec.dtype for spec in call.used.values()):
        wide = "torch.cdouble if t.is_complex() else torch.double if t.is_floating_point() else t.dtype"
    copy = f't.detach().to("cpu", {wide}, copy=True).contiguous()'
    if call.leaves:
        copy += ".requires_grad_(t.requires_grad)"
    names, (truth, functions) = ", ".join(call.used), lines.truth_function(call)
    before = [
        "",
        *lines.run_definition(call),
        "",
        f"tensors = [{names}]",
        f"copies = [{copy} for t in tensors]",
        f"truth = run({truth}, *copies)  # in float64, on the CPU",
    ]
    return _TestCode([f"got = run({lines.tested_function(call)}, *tensors)", *test], before, functions)


def _test_code(result: Result, call: Call, gpu: bool) -> _TestCode:
    """Return the test that shows a result's leading check.

    A check's name enters the source only once it has matched one of the operator's own.
    """
    called, measures = _calling_lines(result.case, call, gpu), operator(result.case.op).measures
    checks = [check for check in result.checks if check.name != "refuses_nan"]
    if not checks or result.verdict not in ("wrong", "pass"):
        return _TestCode(called)
    first = leading_check(checks)
    if first.name in measures and not first.form:
        return _test_by_measure(first, measures[first.name], called)
    of_outputs = [
        check
        for check in checks
        if check.name in call.results or re.fullmatch(r"output_\d+", check.name, re.ASCII)
    ]
    if first not in of_outputs:
        raise LabError(f"the finding names a check that this {result.case.op} case does not have")
    return _test_of_form(first, call) if first.form else _test_against_float64(first, of_outputs, call)


def _shareable(text: str) -> str:
    """Return the source of a path or a variable's value, without its user's name. `~` is their home again."""
    hidden = Redactor()(text)
    if hidden.startswith("~") and hidden != text:
        return f"os.path.expanduser({literal(hidden)})"
    return literal(hidden)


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


def _loading_lines(path: str) -> list[str]:
    """Return the lines that load saved tensors, and exit with 2 if they cannot."""
    return [
        f"places = {saved_places(path)}",
        "try:",
        f"    saved = {reader_for(path).__name__}(str(next(filter(os.path.exists, places), places[0])))",
        "except Exception as error:",
        '    print("This script cannot load its saved tensors:", error)',
        "    raise SystemExit(2) from None",
    ]


def _set_up_lines(call: Call, gpu: bool) -> list[str]:
    """Return the lines that apply the call's settings of torch and build its inputs."""
    text = list(map(lines.assignment, lines.settings_for(call, gpu)))
    if call.saved:
        text += _loading_lines(call.saved)
    return [*text, *lines.inputs(call)]


def _earlier_case_lines(number: int, call: Call, gpu: bool) -> list[str]:
    """Return the lines that run a case which the fault needs first.

    They leave torch's settings as they found them, as a case in a worker does.
    """
    body = [*_set_up_lines(call, gpu), *lines.statements(call, lines.tested_function(call))]
    settings = lines.settings_for(call, gpu)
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


def _repeated_lines(test: _TestCode, result: Result, call: Call, times: int) -> list[str]:
    """Return the test in a loop of `times` turns. Each turn restores the tensors that the call writes to."""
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
    """Return the case's variables, and the inherited ones that matter and would mean the same elsewhere."""
    inherited = {
        name: value
        for name, value in machine.env.items()
        if name != "OMP_NUM_THREADS"  # the script sets the number itself
        and (known := find_variable(name))
        and not (known.is_path or known.selects_device or why_variable_is_ignored(name, machine, case.op))
    }
    return {**inherited, **case.env}


def _crash_catching_lines(gpu: bool, body: str) -> list[str]:
    """Return the lines with which a script runs itself as a child, so that a crash exits with 1."""
    died = "status not in (0, 2)" if gpu or "SystemExit(2)" in body else "status"
    return [
        'if "--child" not in sys.argv:  # a process cannot report its own crash',
        '    status = subprocess.call([sys.executable, "-X", "faulthandler", __file__, "--child"])',
        f'    sys.exit(f"{DIED} {{status}}" if {died} else status)',
    ]


def _opening_lines(machine: Machine, result: Result, body: str) -> list[str]:
    """Return the lines before `body`: the title, the imports, the variables and the choice of the device."""
    gpu = machine.kind != "cpu"
    before_torch = [env_assignments(_variables(result.case, machine), _shareable).rstrip()]
    if result.verdict == "crash":
        before_torch += _crash_catching_lines(gpu, body)
    code = "\n".join((*before_torch, body))
    imports = [f"import {name}" for name in _MODULES if re.search(rf"(?<![\w.'\"/\\]){name}\.[A-Za-z]", code)]
    text = [
        f"# {result.case.label(('op', 'shape', 'dtype', 'layout', 'mode'))} {_TITLES[result.verdict]}.",
        "# Exits with status 1 while the fault is there, and 0 once it is gone.",
    ]
    if imports:
        text += [*imports, "", *before_torch, ""]
    text += ["import torch", ""]
    if gpu:
        text += [
            "if not torch.cuda.is_available():",
            '    print("This script needs a GPU.")',
            "    raise SystemExit(2)",
        ]
    threads = max(1, min(MOST_THREADS, int(result.threads or machine.threads)))
    return [*text, f"device = {literal(machine.device)}", f"torch.set_num_threads({threads})"]


def _with_alarm(called: list[str], call: Call, limit: float) -> list[str]:
    """Return the lines `called`, inside an alarm that shows where they hang after `limit` seconds."""
    text = []
    if call.leaves:
        text.append(
            "torch.ones(1, requires_grad=True).backward(torch.ones(1))  # the first one imports modules"
        )
    alarm = f"faulthandler.dump_traceback_later({min(limit, LONGEST_S):g}, exit=True)  # shows where it hangs"
    return [*text, alarm, *called, "faulthandler.cancel_dump_traceback_later()"]


def scriptable_call(case: Case) -> Call:
    """Return the call that a case's script makes. Raise LabError for an operator that has no script."""
    op = operator(case.op)
    if not op.listed:
        raise LabError(f"there is no script for {case.op}; run its case as one of the operator that it tests")
    return op.call_of(case)


def script_source(machine: Machine, result: Result, *, limit: float = TIMEOUT_S, repeats: int = 1) -> str:
    """Return the text of a script that exits with 1 while `result`'s fault is there.

    `result`'s cases must have been validated. `limit` is how long a hang is waited for.
    """
    gpu, call = machine.kind != "cpu", scriptable_call(result.case)
    earlier_calls = [scriptable_call(case) for case in result.depends_on]
    test = _test_code(result, call, gpu)
    called = _repeated_lines(test, result, call, result.case.get("calls", 1) * repeats)
    if result.verdict == "timeout":
        called = _with_alarm(called, call, limit)
    all_calls = (*earlier_calls, call)
    readers = [reader_for(made.saved) for made in all_calls if made.saved]
    helpers = printed(*readers, *(helper for made in all_calls for helper in made.helpers))
    judge = [block for block in printed(*test.functions) if block not in helpers]
    parts = [f"\n{block}\n" for block in helpers]
    for number, earlier in enumerate(earlier_calls, 1):
        parts += _earlier_case_lines(number, earlier, gpu)
    parts += _set_up_lines(call, gpu)
    parts += [f"\n{block}\n" for block in judge]
    parts += [*test.before, *called, 'print("OK with torch", torch.__version__)']
    body = "\n".join(parts)
    return re.sub(r"\n{3,}", "\n\n", "\n".join((*_opening_lines(machine, result, body), body))) + "\n"
