"""What all the runs of one command share: the user's files, input and requests, and permission."""

from __future__ import annotations

import os
import stat
import threading
import webbrowser
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from rocmlab.engine.log import decoded
from rocmlab.engine.user_files import RunFiles, UserFiles
from rocmlab.investigation.program.permission import FILES, Ask, Permission
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.recording.run_end import RunEnd
from rocmlab.investigation.serving.server import ServerRun
from rocmlab.investigation.serving.workload import Recording, private_texts
from rocmlab.model.words import join_words, relative_if_inside

MOST_LISTED_FILES = 5
INPUT_BYTES, SHORTEST_INPUT = 64 << 10, 8  # of the input that is kept out of logs, and of one line of it


def _listed_files(paths: Iterable[Path], folder: Path) -> str:
    """Return the first few paths as words, relative to the program's folder where they lie in it."""
    texts = [str(relative_if_inside(path, folder)) for path in paths]
    if len(texts) > MOST_LISTED_FILES:
        texts[MOST_LISTED_FILES:] = [f"{len(texts) - MOST_LISTED_FILES:,} more"]
    return join_words(texts, "and")


class Session(Permission, AbstractContextManager["Session"]):
    """Holds what one command's runs of a program share: the user's files, input, requests and permission.

    It can be used again after it has been closed.
    """

    def __init__(self, program: Program, yes: bool = False, ask: Ask | None = None) -> None:
        super().__init__(program.name, yes, ask, program.env)
        self.program = program
        self.protects = True  # until the user agrees to go on without a copy of some file
        self.strays: dict[Path, None] = {}  # files from unseen writers, so that later runs start differently
        self.recording: Recording | None = None  # of a server's requests, once its user has made them
        self.missed_requests = False  # a server may have been given work in a way that cannot be recorded
        self.has_asked_for_requests = False  # a run has waited for those, so no other does
        self._may_open_pages = not program.request
        self._files: UserFiles | None = None
        self._notes: dict[str, None] = {}
        self._input_start: int | None = None  # the place in the lab's input, if that is a file
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(0).st_mode):
                self._input_start = os.lseek(0, 0, os.SEEK_CUR)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop protecting the user's files, until the next run."""
        files, self._files = self._files, None
        if files:
            files.close()

    @property
    def files(self) -> UserFiles:
        """The protection of the user's files, which begins when it is first asked for."""
        if not self._files:
            program = self.program
            self._files = UserFiles(program.name, program.folder, program.named_folders())
            self._notes.update(dict.fromkeys(self._files.recovered))
        return self._files

    @property
    def input_tape(self) -> Path:
        """The file that holds what the program has read, for its later runs."""
        return self.files.folder / "input"

    @property
    def file_notes(self) -> tuple[str, ...]:
        """Sentences for the user about files that were recovered, left behind or not put back."""
        return tuple(self._notes)

    @property
    def notes(self) -> tuple[str, ...]:
        """The `file_notes`, and sentences on where the last run's files are and why the work ended early."""
        notes = list(self._notes)
        if self._files and self._files.kept_paths:
            kept = self._files.kept
            notes.append(
                f"What its last run wrote ({self.kept_names}) was taken away again, and is kept in {kept}."
            )
        if self.halted:
            notes.append(self.halted)
        return tuple(dict.fromkeys(notes))

    @property
    def kept_names(self) -> str:
        """The files of the last run that are kept, as words."""
        return _listed_files(self.files.kept_paths, self.files.cwd)

    def rewind_input(self) -> None:
        """Let the next run read the lab's input from its start, if that is a file."""
        if self._input_start is not None:
            os.lseek(0, self._input_start, os.SEEK_SET)

    def hide_input(self) -> None:
        """Keep what the program was given to read out of its logs. It may be a prompt or a password."""
        data = b""
        with suppress(OSError):
            if self._input_start is None:
                with self.input_tape.open("rb") as tape:
                    data = tape.read(INPUT_BYTES)
            else:
                self.rewind_input()
                data = os.read(0, INPUT_BYTES)
        if data:
            lines = (line.strip() for line in decoded(data).splitlines())
            self.program.secrets.add(line for line in lines if len(line) >= SHORTEST_INPUT)

    def open_page(self, url: str) -> None:
        """Open the first page that the program asks for. A browser of its own would be ended with it."""
        if self._may_open_pages and not self.recording and url.startswith(("http://", "https://", "file:")):
            self._may_open_pages = False
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    def note_requests(self, server: ServerRun, end: RunEnd) -> None:
        """Keep a run's requests out of logs. If a person has made them, keep them for the later runs."""
        for exchange in server.workload.exchanges:
            self.program.secrets.add(private_texts(exchange))
        if server.needs_person and end.status != 0:  # a program that ends by itself needs none
            tape = server.workload.tape
            is_unknown_kind = server.workload.protocol and not all(
                request.only_reads for request in tape.exchanges
            )
            self.missed_requests = not server.ports or tape.has_unreadable_client or bool(is_unknown_kind)
            self.recording = server.workload.recording(
                server.ports, end.finished and end.failure in ("", "wrong")
            )

    def add_survivors(self, pids: Iterable[int]) -> None:
        """Note processes that a kill did not end. Nothing is run while one of them exists."""
        super().add_survivors(pids)
        if problem := self._survivor_problem():
            self._notes[problem] = None

    def note_files(self, run: RunFiles) -> None:
        """Take in what became of one run's files."""
        folder, notes = self.files.cwd, []
        self.strays.update(dict.fromkeys(run.strays))
        if run.strays:
            strays = _listed_files(run.strays, folder)
            notes.append(f"A writer that rocmlab cannot see made {strays}, which was left in place.")
        if run.dropped:
            notes.append(f"There was no room to keep the run's own {_listed_files(run.dropped, folder)}.")
        if lost := {path: why for path, why in run.unrestored.items() if path not in self.strays}:
            kept = [path for path in run.originals if path in lost]
            text = f"rocmlab could not put back {_listed_files(lost, folder)}: {next(iter(lost.values()))}."
            if kept:
                text += f" The original of {_listed_files(kept, folder)} is in {self.files.originals}."
            notes.append(text)
            self.add_risk(FILES, f"{text} Another run may change your files again.")
        self._notes.update(dict.fromkeys(notes))
