"""What an investigation is asked to do, and how it reaches the person who asked."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from rocmlab.engine.child import Listener
from rocmlab.engine.stop import Stop
from rocmlab.engine.trace_file import read_trace
from rocmlab.investigation.other_builds.asked import NamedBuilds, parse_index
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.permission import Ask
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.request import PathLike, ProgramRequest, each_python, parse_seconds
from rocmlab.knowledge.switches import SwitchGrid
from rocmlab.model import defaults
from rocmlab.model.axes import whole_number
from rocmlab.model.errors import LabError
from rocmlab.model.layer_trace import LayerTrace
from rocmlab.model.words import spell_command, spell_option


@dataclass(frozen=True, kw_only=True)
class InvestigateRequest(ProgramRequest):
    """The arguments of `rocmlab.investigate`, no more and no fewer. The command and the form build it too."""

    script: PathLike | None = None
    python: PathLike | None = None
    switches: SwitchGrid = None  # one value of each, which every run has
    out: PathLike | None = None
    overwrite: bool = False
    slow: bool = False  # the program works, and the question is where its time goes
    wrong: bool = False  # it runs, but its result is wrong, so whole runs are compared too
    against: PathLike | Sequence[PathLike] | None = (
        None  # layer traces or devices, to compare it with as well
    )
    calls: int | None = None  # the watching ends after this many calls
    seconds: float | None = None  # or after this long
    finding: int = 0  # which of the culprits to follow first
    search_seconds: float = defaults.INVESTIGATE_SEARCH_S  # for the search over switches
    shrink_seconds: float = defaults.INVESTIGATE_SHRINK_S
    builds: bool | NamedBuilds = False  # True for those that could bear on the failure
    index_url: str | None = field(default=None, repr=False)  # it may hold credentials
    share_pictures: bool = False  # report.html may show what the program drew

    def validated(self) -> InvestigateRequest:
        """Return the request with the options that steer the steps parsed, or refuse one that is wrong."""
        if self.index_url and not self.builds:
            raise LabError(
                f"{spell_option('index_url')} is for other builds; add {spell_option('builds', True)}"
            )
        if self.builds and self.slow:
            raise LabError(
                f"to find a slower build, use {spell_command('bisect')} with {spell_option('slow', True)}"
            )
        if (self.wrong or self.against) and self.slow:
            raise LabError(
                f"ask either why it is wrong or why it is slow: {spell_option('wrong', True)} and "
                f"{spell_option('slow', True)} take different runs"
            )
        return replace(
            self,
            wrong=bool(self.wrong or self.against),
            index_url=parse_index(self.index_url),
            slow=bool(self.slow),
            finding=whole_number("finding", "", 0, least=0).parse(self.finding),
            search_seconds=parse_seconds("search_seconds", self.search_seconds),
            shrink_seconds=parse_seconds("shrink_seconds", self.shrink_seconds),
        )

    def runs_to_compare(self, program: Program) -> dict[str, LayerTrace | Change]:
        """Return what `against` names: a layer trace, or the change that chooses another device."""
        others: dict[str, LayerTrace | Change] = {}
        for name in (os.fspath(path) for path in each_python(self.against) if path):
            if name == "cuda":
                raise LabError(f"{spell_option('against')} needs the number of the other GPU, such as cuda:1")
            if re.fullmatch(r"cpu|cuda:\d+", name):
                others["the CPU" if name == "cpu" else name] = Change.of_case(expand(program, device=name)[0])
            else:
                others[name] = read_trace(name)
        return others


@dataclass
class FrontEnd:
    """The terminal, cell or form that started an investigation. Its progress goes to `engine.activity`."""

    show_output: Listener = lambda data: None  # gets what the program prints
    ask: Ask | None = None  # asks whether a risky run may be made; None if there is nobody to ask
    stop: Stop = field(default_factory=Stop)
    # Gets the address of a server's page while the server waits for the user's request, and then "".
    show_address: Callable[[str], None] = lambda address: None
    program_is_running: bool = field(default=False, init=False)

    def press_stop(self) -> None:
        """Stop as Ctrl-C does: end the program if it is running, and else the whole investigation."""
        self.stop.request(final=not self.program_is_running)
