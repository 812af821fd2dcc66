"""What a server adds to a program run: who makes its requests, and what they show of how it ended."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from rocmlab.engine.child import Child, UserProgramOptions
from rocmlab.engine.exits import how_it_ended, is_not_found
from rocmlab.investigation.program.application import application_of
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.recording import run_end
from rocmlab.investigation.recording.run_end import RunEnd
from rocmlab.investigation.serving.pictures import Picture
from rocmlab.investigation.serving.server import ServerRun
from rocmlab.model.errors import LabError
from rocmlab.model.words import last_line

URL_VARIABLE = "ROCMLAB_URL"  # gives the request command the server's address


def start_users_command(command: str, program: Program, session: Session, **variables: str) -> Child:
    """Start the check or the request command, in the program's folder, and with its Python as `python`.

    It runs without the change on trial, which could bend its judgement.
    """
    path = os.pathsep.join((str(Path(program.python).parent), os.environ.get("PATH", "")))
    env = {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1", **variables}
    return Child(command, env=env, cwd=program.folder, care=UserProgramOptions(session.files.heartbeat))


def server_run(program: Program, session: Session, folder: Path) -> ServerRun:
    """Return what follows the requests of a run, should it be a server's. Its traffic goes into `folder`."""

    def start_command(url: str) -> Child:
        # A proxy must not get the requests.
        loopback = ",".join(filter(None, ("127.0.0.1,localhost,::1", os.environ.get("no_proxy"))))
        return start_users_command(
            program.request, program, session, no_proxy=loopback, **{URL_VARIABLE: url}
        )

    application = application_of(program)
    protocol = application.server if application else None
    return ServerRun(folder, protocol, start_command if program.request else None, session.recording)


def with_outcome_of_requests(end: RunEnd, server: ServerRun, picture: Picture | None) -> RunEnd:
    """Return the ending of a run that has not failed otherwise, with the failure that its client has seen.

    Raise LabError if the user's request command is itself at fault.
    """
    if end.failure:
        return end
    if not server.was_asked:
        if end.status == 0 and not server.needs_person:
            return replace(end, unchecked="it ended before it was given its requests", finished=False)
        return end
    if reply := server.workload.failed_reply():
        return end.failed("error", reply, cause=run_end.REPLY)
    if picture and picture.is_black:
        return end.failed("wrong", "drew a black picture", cause=run_end.PICTURE)
    if (command := server.command_end) and command.status:
        last_words = last_line(command.output)
        reason = f"the request command {how_it_ended(command.status)}" + (last_words and f": {last_words}")
        gave_work = server.workload.work_requests or server.has_worked
        if is_not_found(command.status, command.output) or not gave_work:
            raise LabError(f"the server at {server.url or 'its port'} was given no work, and {reason}")
        return end.failed("wrong", f"served, and {reason}", reason, run_end.CHECK)
    return replace(end, unchecked=server.untested, finished=False) if server.untested else end
