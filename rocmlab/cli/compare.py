"""`rocmlab compare`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.parsing import ProgramCommand, script_arguments
from rocmlab.cli.printing import exit_with, print_result
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.ops import operators


def _runs_and_axes(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Split a command line into runs and axes. Which options are axes is known only once the operator is."""
    legal = [axis.name for axis in operators()[words[0]].axes] if words[0] in operators() else []
    runs, axes, remaining = [], defaultdict(list), iter(words)
    for word in remaining:
        if not word.startswith("--"):
            runs.append(word)
            continue
        flag, _, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if not legal:
            raise LabError(f"no such option: {flag}")
        if name not in legal:
            raise unknown_name(f"{words[0]} setting", name, legal)
        value = value or next(remaining, "")
        if not value:
            raise LabError(f"{flag} needs a value")
        axes[name].append(value)
    return runs, axes


def compare(
    context: typer.Context,
    words: Annotated[
        Optional[list[str]],
        typer.Argument(
            metavar="RUN RUN2... | OP [SETTINGS] | SCRIPT [-- ARGS]",
            help="Run files or layer traces, the baseline first. Or an operator, script or notebook, "
            "as for `rocmlab run`.",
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
    request: options.Request = None,
    yes: options.Yes = False,
) -> None:
    """Show what was fixed, broke, got faster or slower, or where traces part. Exits 1 on a regression."""
    from rocmlab.api import compare as api
    from rocmlab.api.report import report
    from rocmlab.engine import outputs
    from rocmlab.investigation.program.program import is_program

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise LabError(f"a comparison is written as a page; end {out.name} with .html, or use --json")
    if out:
        outputs.writable_report_path(out, overwrite)
    words = list(words or ())
    args = script_arguments(context, words)
    if words and not module and (words[0] in operators() or not is_program(words[0], python or ())):
        words, args = [*words, *args], []  # only a program has arguments of its own
    runs, axes = _runs_and_axes(words) if words else ([], {})
    comparison = api.compare(
        *runs,
        python=python,
        env=env,
        device=device,
        timeout=timeout,
        timing=timing,
        allow_env=allow_env,
        module=module,
        args=args,
        cwd=cwd,
        switches=switch,
        repeat=repeat,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        yes=yes,
        **axes,
    )
    print_result(comparison, as_json)
    if out:
        report(comparison, out, redact=redact, overwrite=overwrite)
    exit_with(comparison.document().overall_status, fail_on)


def register(app: typer.Typer) -> None:
    app.command(cls=ProgramCommand, context_settings={"ignore_unknown_options": True})(compare)
