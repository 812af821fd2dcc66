"""The `rocmlab` command. Every module here with a `register(app)` adds its own commands."""

import errno
import io
import pkgutil
import sys
from importlib import import_module
from typing import Annotated, Any, NoReturn, TextIO

import typer

from rocmlab import cli
from rocmlab.model.errors import LabError

HELP = """From a PyTorch failure on an AMD GPU to its cause, a proven workaround and a report.

Exit status: 0 nothing found, 1 a finding, 2 the command could not do its job, or the run is incomplete."""


def _refuse_completion_in_powershell(arguments: list[str]) -> None:
    if sys.platform == "win32" and arguments[:1] == ["--install-completion"]:
        raise LabError(
            "in PowerShell that would also set your execution policy to Unrestricted; "
            "add what `rocmlab --show-completion` prints to your $PROFILE instead"
        )


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("rocmlab", version("rocmlab"))
        sys.exit(0)


def _before_each_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Put back the files of a rocmlab that was killed, and show progress. A server has none to show."""
    from rocmlab.engine.undo import finish_abandoned

    for line in finish_abandoned():
        print(line, file=sys.stderr)
    if context.invoked_subcommand != "lab" and sys.stderr.isatty():
        from rocmlab.views.progress import working

        context.with_resource(working("Working"))


def build() -> typer.Typer:
    """Return the application, with the commands of every module here."""
    app = typer.Typer(help=HELP, pretty_exceptions_enable=False)
    app.callback()(_before_each_command)
    for module in pkgutil.iter_modules(cli.__path__):
        register = getattr(import_module(f"{cli.__name__}.{module.name}"), "register", None)
        if register:
            register(app)
    return app


def _exit_with_error(reason: str) -> NoReturn:
    print("rocmlab:", " ".join(reason.split()), file=sys.stderr)
    sys.exit(2)


def _usage_message(error: Any) -> str:
    """Return a usage error's message. That of an unknown command also lists the commands."""
    message: str = error.format_message()
    group = getattr(getattr(error, "ctx", None), "command", None)
    names = getattr(group, "commands", None)
    return f"{message} Choose from {', '.join(names)}." if names and "command" in message else message


class _ForgivingPipe(io.FileIO):
    """A pipe whose reader may go away, as `head` does, and change neither the work nor its exit status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows'
                raise
            return len(data)


def _safe_stream(stream: TextIO) -> TextIO:
    """Return the stream in a form that neither a closed pipe nor an unprintable character can break."""
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    if not stream.isatty() and not stream.seekable():
        pipe = io.BufferedWriter(_ForgivingPipe(stream.fileno(), "w", closefd=False))
        stream = io.TextIOWrapper(pipe, stream.encoding, line_buffering=True)
    stream.reconfigure(errors="backslashreplace")  # a redirected Windows console is not UTF-8
    return stream


def main() -> NoReturn:
    """Run the command line. Any error is printed as one line, with exit status 2."""
    sys.stdout, sys.stderr = _safe_stream(sys.stdout), _safe_stream(sys.stderr)
    try:
        _print_version(sys.argv[1:] == ["--version"])  # without loading every command
        _refuse_completion_in_powershell(sys.argv[1:])
        status = build()(sys.argv[1:] or ["--help"], prog_name="rocmlab", standalone_mode=False)
    except LabError as error:
        _exit_with_error(str(error))
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        # The class of usage errors is click's or typer's own copy of it, depending on the release.
        if hasattr(error, "format_message"):
            _exit_with_error(_usage_message(error))
        _exit_with_error(f"internal error, please report it: {error!r}")
    sys.exit(status or 0)
