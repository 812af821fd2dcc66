"""A run's cases in the order of its plan, finished or not, and the settings in which they differ."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from rocmlab.model.case import Case, phrase
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, settings, unlike, varying
from rocmlab.model.result import Result
from rocmlab.views.labels import library_of, short_labels
from rocmlab.views.shorten import abridged, short_variables

NOT_RUN = "not run"
LONGEST_VALUE, LONGEST_DIFFERENCE = 28, 64  # characters


class Place(NamedTuple):
    number: int | None  # of the result in its run; None if the case has not run
    result: Result  # or a stand-in, whose verdict is NOT_RUN
    settings: dict[str, str]

    def key(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.settings.get(name, "-") for name in names)


class Lineup:
    """The grid and the plots are laid out from this, so nothing in them moves as results arrive."""

    def __init__(
        self,
        results: Sequence[Result],
        pending: Sequence[Case] = (),
        plan: Sequence[Case] = (),
        machines: Sequence[Machine] = (),
    ) -> None:
        names = [machine.name for machine in machines]
        self.results, self.planned = results, bool(plan or pending)
        self.places = [Place(number, result, settings(result)) for number, result in enumerate(results)]
        taken = {(result.case, result.machine) for result in results} if pending else set()
        for case in pending:
            machine = next((name for name in names if (case, name) not in taken), "")
            taken.add((case, machine))
            stand_in = Result(case, NOT_RUN, machine=machine)
            self.places.append(Place(None, stand_in, settings(stand_in)))
        if plan:
            order, rank = ({one: index for index, one in enumerate(some)} for some in (plan, names))
            self.places.sort(key=lambda p: (order.get(p.result.case, -1), rank.get(p.result.machine, 0)))
        every = [place.result for place in self.places]
        self.unlike, self.values = unlike(every), varying(every)
        if len({result.case for result in every}) == len(every):  # which GPU took a case is chance
            self.values.pop("machine", None)
        if self.crossed:
            self._nest()
        variables = short_variables({name for result in every for name in result.case.env})
        self.short = {name: variables[name] for name in self.values if variables.get(name, name) != name}
        if "vendor" in self.values and len(libraries := set(map(library_of, machines))) == 1:
            self.short["vendor"] = libraries.pop()

    def _nest(self) -> None:
        """The setting that changes least often comes first."""
        steps = list(pairwise(place.settings for place in self.places))
        names = sorted(self.values, key=lambda name: sum(a.get(name) != b.get(name) for a, b in steps))
        self.values = {name: self.values[name] for name in names}

    @classmethod
    def of(cls, run: RunRecord) -> Lineup:
        return cls(run.results, run.pending, run.plan, run.machines)

    @property
    def crossed(self) -> bool:
        """Whether most combinations of the values are there, as in a sweep and not in a capture."""
        return not self.unlike and math.prod(map(len, self.values.values())) <= 4 * len(self.places)

    def nested(self, keys: Iterable[tuple[str, ...]], names: Sequence[str]) -> list[tuple[str, ...]]:
        """Combinations of these settings' values, in the order of the first setting, then of the next."""
        ranks = [{value: rank for rank, value in enumerate(self.values[name])} for name in names]
        return sorted(keys, key=lambda key: [rank[value] for rank, value in zip(ranks, key)])

    def name(self, setting: str) -> str:
        return self.short.get(setting, setting)

    def briefs(self, setting: str, limit: int = LONGEST_VALUE) -> dict[str, str]:
        """A short form of each of its values."""
        return abridged(self.values[setting], limit, LONGEST_DIFFERENCE)

    def phrases(self, setting: str, limit: int = LONGEST_VALUE) -> dict[str, str]:
        """Each of its values, briefly, and with its name where the value does not explain itself."""
        briefs = self.briefs(setting, limit)
        if setting == "python":
            return briefs
        return {value: phrase(self.name(setting), brief) for value, brief in briefs.items()}

    def labels(self) -> list[str]:
        """One for each place."""
        return short_labels([place.result for place in self.places], self.short)
