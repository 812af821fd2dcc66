"""`rocmlab doctor` and `rocmlab probe`."""

from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import exit_with, print_result


def doctor(
    python: options.Python = None,
    device: options.Device = None,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Seconds that the import of torch, or one run, may take.")
    ] = options.TIMEOUT_S,
    build: Annotated[
        Optional[str],
        typer.Option(
            "--build", metavar="BUILD", help="Download this one beside your own, and check it instead."
        ),
    ] = None,
    index_url: options.IndexUrl = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before that download.")] = False,
    as_json: options.Json = False,
) -> None:
    """Check an installation; for an operator that fails, give the cause and a proven workaround."""
    from rocmlab.api import doctor as api

    report = api.doctor(
        python=python, device=device, timeout=timeout, build=build, index_url=index_url, yes=yes
    )
    print_result(report, as_json)
    exit_with(report.overall_status, "serious")


def probe(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="hiprtc, thrust or cmake.",
            autocompletion=options.complete_from("hiprtc", "thrust", "cmake"),
        ),
    ],
    python: options.Python = None,
    gfx: Annotated[
        Optional[str], typer.Option(help="hiprtc: a target or a GPU's name. Default: this GPU, else gfx1200.")
    ] = None,
    compiler: Annotated[
        Optional[str], typer.Option(metavar="PATH", help="thrust: default hipcc, else the C++ compiler.")
    ] = None,
    package: Annotated[Optional[str], typer.Option(help="cmake: what to find. Default: migraphx.")] = None,
    headers: Annotated[
        Optional[str],
        typer.Option(metavar="FOLDER", help="hiprtc: if it lacks C++ headers, write rocmlab's own there."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check one build tool, and reproduce its known failure and remedy in a scratch folder."""
    from rocmlab.api import doctor as api

    report = api.probe(name, python=python, gfx=gfx, compiler=compiler, package=package, headers=headers)
    print_result(report, as_json)
    exit_with(report.overall_status, "serious")


def register(app: typer.Typer) -> None:
    app.command()(doctor)
    app.command()(probe)
