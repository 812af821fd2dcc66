"""`rocmlab replay`."""

import json
from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.parsing import LogCommand, log_source
from rocmlab.cli.printing import leave, say
from rocmlab.cli.ranking import print_ranking
from rocmlab.model.codec import encode


def replay(
    context: typer.Context,
    file: Annotated[
        Optional[str],
        typer.Argument(
            metavar="FILE",
            help="A log of MIOpen, rocBLAS or hipBLASLt, or a TunableOp file. - is standard input.",
        ),
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Only list the cases; run nothing.")] = False,
    as_json: options.Json = False,
    example: Annotated[bool, typer.Option("--example", help="Take the example log.")] = False,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    python: options.Python = None,
    device: Annotated[
        Optional[str],
        typer.Option(
            help="cpu, cuda or cuda:N. Default: the first GPU, else the CPU.",
            autocompletion=options.complete_device,
        ),
    ] = None,
    timeout: options.Timeout = options.TIMEOUT_S,
    timing: options.Timing = True,
    fail_on: options.FailOn = "any",
) -> None:
    """Turn a log's library calls into distinct cases, run them, and rank them by total time."""
    from rocmlab.api.replay import replay
    from rocmlab.investigation.analysis.workload import calls, ranked
    from rocmlab.views.ranking import describe
    from rocmlab.views.replay import Listing

    found = replay(
        log_source(context, file),
        example=example,
        list_only=list_only,
        python=python,
        device=device,
        timing=timing,
        timeout=timeout,
        out=out,
        overwrite=overwrite,
    )
    if not isinstance(found, Listing):
        if as_json:
            results = ranked(found.results)
            listed = Listing(
                tuple(r.case for r in results), tuple(map(calls, results)), found.skipped, found.notes
            )
            print(
                json.dumps({**listed.to_dict(), "results": encode(results), "state": found.state}, indent=2)
            )
        else:
            print_ranking(found)
        leave(found.standing, fail_on)
    data = found.to_dict()
    if as_json:
        print(json.dumps(data, indent=2))
        return
    for case, count, commands in zip(found.cases, found.counts, data["commands"]):
        say("\n          ".join((f"{count:>6,}  {describe(case)}", *commands)))
    for skipped in found.skipped:
        say(f"{skipped.count:>6,}  not replayed: {skipped.reason}\n          {skipped.command}")
    say("\n".join(("", found.headline, *found.notes)))


def register(app: typer.Typer) -> None:
    app.command(cls=LogCommand)(replay)
