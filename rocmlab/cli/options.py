"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.investigation.status import parse_fail_on

Python = Annotated[
    Optional[str], typer.Option(metavar="PATH", help="The Python under test, or its environment's folder.")
]
Device = Annotated[
    Optional[str], typer.Option(help="cpu, cuda or cuda:N. Default: every visible GPU, else the CPU.")
]
Timeout = Annotated[float, typer.Option(metavar="S", help="Seconds that one case may take.")]
Timing = Annotated[bool, typer.Option("--timing/--no-timing", help="Measure latency too.")]
Out = Annotated[Optional[Path], typer.Option(metavar="RUN", help="Save the results to this run file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunFile = Annotated[Path, typer.Argument(metavar="RUN", help="A run file.")]
Finding = Annotated[int, typer.Option(metavar="N", help="Which of the run's findings, counted from 0.")]
AllowEnv = Annotated[
    bool, typer.Option("--allow-env", help="Apply the run's variables even if rocmlab does not list them.")
]
Env = Annotated[
    Optional[list[str]], typer.Option(metavar="NAME=0,1,unset", help=r"A variable to toggle. \, is a comma.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run file of this same command.")]
FailOn = Annotated[
    str,
    typer.Option(metavar="any|serious", callback=parse_fail_on, help="Which findings make it exit 1."),
]
Redact = Annotated[bool, typer.Option(help="Remove names, home paths, serials and tokens.")]
