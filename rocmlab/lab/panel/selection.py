"""Which case of a panel is selected, and what the buttons have made of each."""

from __future__ import annotations

from collections import OrderedDict

from rocmlab.model.case import Case, phrase
from rocmlab.model.record import RunRecord, settings, unlike, varying
from rocmlab.model.result import Result
from rocmlab.views.view import View

REMEMBERED = 40  # drawings; a busy browser may still show an earlier one when it is clicked

Key = tuple[Case, str]


def key_of(result: Result) -> Key:
    """A program's case has a result under each Python, while a call's may move to another GPU."""
    return result.case, result.machine if result.case.is_script else ""


class Selection:
    """It stays on the case that was clicked, or else goes to the first finding."""

    def __init__(self) -> None:
        self.run, self.drawing = RunRecord((), ()), 0
        self.wants_small = False  # the shrunk form of the case, where it has one
        self.index = 0  # in the run's results
        self._picked: Key | None = None
        self._drawn: OrderedDict[int, RunRecord] = OrderedDict()
        self._small: dict[Key, RunRecord] = {}
        self._made: dict[Key | None, View] = {}  # None is the whole run

    def drew(self, run: RunRecord) -> None:
        self.run, self.drawing = run, self.drawing + 1
        self._drawn[self.drawing] = run
        if len(self._drawn) > REMEMBERED:
            self._drawn.popitem(last=False)
        self._find()

    def pick(self, index: int, drawing: int) -> None:
        results = self._drawn[drawing].results if drawing in self._drawn else ()
        if 0 <= index < len(results):
            self._picked, self.wants_small = key_of(results[index]), False
            self._made.pop(None, None)
            self._find()

    def hold(self) -> None:
        """A finding that comes later no longer takes it."""
        self._picked = key_of(swept) if (swept := self.swept) else None

    def _find(self) -> None:
        keys = [key_of(result) for result in self.run.results]
        wanted = (self._picked, *map(key_of, self.run.findings[:1]))
        self.index = next((keys.index(key) for key in wanted if key in keys), 0)

    @property
    def swept(self) -> Result | None:
        """As the grid has it."""
        return self.run.results[self.index] if self.run.results else None

    @property
    def small(self) -> RunRecord | None:
        """The run of its shrunk form."""
        return self._small.get(key_of(swept)) if (swept := self.swept) else None

    @property
    def is_small(self) -> bool:
        return self.wants_small and self.small is not None

    @property
    def result(self) -> Result | None:
        return self.small.results[0] if self.small and self.wants_small else self.swept

    @property
    def name(self) -> str:
        """A case's label leaves out settings that may be just what tells it from the others here."""
        if not (result := self.result):
            return ""
        label, own, run = result.case.label(), settings(result), self.run
        differing = () if self.is_small or unlike(run.results) else varying(run.results)
        more = (phrase(name, own[name]) for name in differing if name in own)
        return " ".join([label, *(words for words in more if f" {words} " not in f" {label} ")])

    @property
    def made(self) -> View | None:
        return self._made.get(None) or (self._made.get(key_of(result)) if (result := self.result) else None)

    def file(self, result: Result | None, view: View) -> None:
        """What a button made of `result`, or with None of the whole run."""
        self._made.pop(None, None)
        self._made[key_of(result) if result else None] = view

    def shrank(self, swept: Result, small: RunRecord, view: View) -> None:
        self._small[key_of(swept)] = small
        self.file(small.results[0], view)
        if (now := self.swept) and key_of(now) == key_of(swept):
            self.wants_small = True

    def forget(self, everything: bool) -> None:
        """What was made of the whole run, since its cases change; or all that was made."""
        self._made.pop(None, None)
        if everything:
            self._made.clear()
            self._small.clear()
