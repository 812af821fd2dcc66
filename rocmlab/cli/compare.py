"""`rocmlab compare`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import CASE, explain, leave, say
from rocmlab.cli.table import Column, print_table
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.words import plain_signs
from rocmlab.ops import operators

if TYPE_CHECKING:
    from rocmlab.views.compare import Comparison

_STYLES = {"fixed": "green", "faster": "green", "broken": "red", "slower": "red", "same": "dim", "": "yellow"}
_COLUMNS = (Column("change", styles=_STYLES), CASE, Column("detail", wraps=True))


def _split(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The runs and the axes. Which options are axes is known only once the operator is."""
    legal = [axis.name for axis in operators()[words[0]].axes] if words[0] in operators() else []
    runs, axes, rest = [], defaultdict(list), iter(words)
    for word in rest:
        if not word.startswith("--"):
            runs.append(word)
            continue
        flag, _, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if name not in legal:
            raise (
                unknown(f"{words[0]} setting", name, legal) if legal else LabError(f"no such option: {flag}")
            )
        if not (value := value or next(rest, "")):
            raise LabError(f"{flag} needs a value")
        axes[name].append(value)
    return runs, axes


def _print(comparison: "Comparison") -> None:
    traits = [f"{trait}: {' -> '.join(values)}" for trait, values in comparison.machine_differences.items()]
    for lines in filter(None, (comparison.machines, traits)):
        explain(plain_signs("\n".join((*lines, ""))))
    for name, found in comparison.each():
        moved = any(not pair.same_device for pair in found.pairs)
        if rows := [row for row in comparison.rows(found, name) if row.change != "same" or moved]:
            if len(comparison.runs) > 2:
                say(f"{name}:")
            print_table(_COLUMNS, ((row.change, row.label, row.detail) for row in rows))
            say()
    explain(plain_signs("\n".join((comparison.headline, *comparison.remarks))))


def compare(
    context: typer.Context,
    words: Annotated[
        Optional[list[str]],
        typer.Argument(
            metavar="RUN RUN2... | OP [SETTINGS] | SCRIPT [-- ARGS]",
            help="Run files, the baseline first. Or an operator or a script, as for `rocmlab run`.",
        ),
    ] = None,
    python: Annotated[
        Optional[list[str]],
        typer.Option(metavar="PATH", help="Run the sweep, or RUN's cases, under this Python. Repeatable."),
    ] = None,
    env: options.Env = None,
    device: options.Device = None,
    timeout: options.Timeout = 120,
    timing: options.Timing = True,
    allow_env: options.AllowEnv = False,
    as_json: options.Json = False,
    out: Annotated[Optional[Path], typer.Option(metavar="PAGE", help="Also write this .html page.")] = None,
    redact: options.Redact = True,
    overwrite: options.Overwrite = False,
    fail_on: options.FailOn = "any",
    switch: options.Switch = None,
    repeat: options.Repeat = 1,
    module: options.Module = None,
    cwd: options.Cwd = None,
    fail_pattern: options.FailPattern = None,
    check: options.Check = None,
    yes: options.Yes = False,
) -> None:
    """Show what was fixed, broke, got faster or slower. Exits 1 on a regression."""
    from rocmlab.api import compare as api
    from rocmlab.api.reports import report
    from rocmlab.engine import outputs
    from rocmlab.investigation.analysis.compare import standing_between
    from rocmlab.investigation.program.program import is_program

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise LabError(f"a comparison is written as a page; end {out.name} with .html, or use --json")
    if out:
        outputs.checked_report(out, overwrite)
    words = list(words or ())
    args = options.arguments(context, words)
    if words and not module and (words[0] in operators() or not is_program(words[0], python or ())):
        words, args = [*words, *args], []
    runs, axes = _split(words) if words else ([], {})
    own: dict[str, Any] = {"module": module, "args": args, "cwd": cwd, "switches": switch, "repeat": repeat}
    own |= {"fail_pattern": fail_pattern, "check": check, "yes": yes}
    where: dict[str, Any] = {"python": python, "device": device, "allow_env": allow_env}
    comparison = api.compare(*runs, env=env, timing=timing, timeout=timeout, **where, **own, **axes)
    if as_json:
        print(json.dumps(comparison.to_dict(), indent=2))
    else:
        _print(comparison)
    if out:
        report(comparison, out, redact=redact, overwrite=overwrite)
    leave(standing_between(comparison.differences), fail_on)


def register(app: typer.Typer) -> None:
    app.command(cls=options.WithArguments, context_settings={"ignore_unknown_options": True})(compare)
