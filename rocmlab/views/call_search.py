"""The result of a search for the workarounds of one call."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.investigation.search.result import SearchResult, Workaround
from rocmlab.model.status import Status
from rocmlab.views.blocks import (
    Badge,
    Banner,
    Block,
    ByFormat,
    Card,
    CodeBox,
    Column,
    Folded,
    Inline,
    Paragraph,
    Section,
    Table,
    dim,
    in_html,
    in_markdown,
    on_screen,
    prose,
    strong,
)
from rocmlab.views.document import Document
from rocmlab.views.labels import verdict_badge
from rocmlab.views.phrases import count, duration, two_digits

LONGEST_SNIPPET_IN_ISSUE = 4_000  # characters; a snippet is whole or absent, since a cut one does not run


def call_search_document(search: SearchResult) -> Document:
    """Return the changes that work, each with the lines to paste, and those that do not."""
    return Document(
        call_search_headline(search),
        call_search_blocks(search),
        Status(search.finding, _is_minor(search)),
        machine=str(search.machine),
        label="workaround" if search.workarounds else "",
    )


def call_search_blocks(search: SearchResult, most_snippets: int | None = None) -> list[Block]:
    """Return the blocks of `call_search_document`. Text has the snippets of the first `most_snippets`."""
    headline, machines = call_search_headline(search), [str(search.machine)]
    blocks: list[Block] = [
        Banner(headline, _tone(search), _remarks(search), machines, text_layout="headline")
    ]
    for number, workaround in enumerate(search.workarounds, 1):
        has_snippet_in_text = most_snippets is None or number <= most_snippets
        blocks.append(on_screen(_workaround_card(search, number, workaround, has_snippet_in_text)))
    failures = [(verdict_badge(tried.result), tried.change, _why_not(tried)) for tried in search.failed]
    return [
        *blocks,
        on_screen(Section("Also tried", [tried_table(failures)])),
        in_markdown(*_for_issue(search)),
    ]


def call_search_headline(search: SearchResult) -> str:
    label, tried = search.case.label(), len(search.workarounds) + len(search.failed)
    if search.workarounds:
        best = search.workarounds[0]
        if search.for_speed:
            return f"{best.change}: still correct, and {_cost(best)}."
        verb = "works" if len(search.workarounds) == 1 else "work"
        works = f"{len(search.workarounds)} of {count(tried, 'change')} {verb}."
        which = f"Least invasive{' that mends the most' if search.others else ''}: {best.change}."
        return f"{works} {which} {_reach(search, best)}".strip()
    if search.stopped_failing:
        return (
            f"No change is proven: {label} stopped failing by itself during the search. "
            "The trials may have filled a cache of compiled kernels."
        )
    if search.stopped:
        return f"Stopped after {count(tried, 'change')}, with nothing found yet."
    if search.for_speed:
        return f"{label} is correct, and none of {count(tried, 'other setting')} is both correct and faster."
    if search.baseline and not search.reproduced:
        return f"The failure does not happen on this machine: {label} failed in {search.rate}."
    return f"Nothing works: {label} failed with each of {count(tried, 'change')}."


def tried_table(rows: Sequence[tuple[Badge, Inline, str]]) -> Table:
    """Return changes that are not offered: each one's verdict, its name, and what happened."""
    columns = Column(), Column(wraps=True), Column(wraps=True, css="rl-dim")
    return Table(columns, rows, css="", scrolls=False)


def _is_minor(search: SearchResult) -> bool:
    result = search.baseline or search.result
    return result is not None and result.is_minor


def _tone(search: SearchResult) -> str:
    if search.workarounds:
        return "good"
    if search.stopped or not search.reproduced:
        return "plain"
    return "minor" if _is_minor(search) else "bad"


def _remarks(search: SearchResult) -> list[Inline]:
    """Return the search's notes, and what an issue says elsewhere or need not say."""
    baseline, label = search.baseline, search.case.label()
    first = last = ""
    if baseline and search.reproduced:
        first = f"Confirmed here: {label}: {baseline.message}"
    elif baseline and baseline.latency:
        first = f"As it is, {label} takes {duration(baseline.latency.median_us)}."
    if search.stopped and search.workarounds:
        last = "The search was stopped before every change had been tried, and the failure run again."
    return [ByFormat(html=first, text=first), *search.notes, ByFormat(html=last, text=last)]


def _workaround_card(search: SearchResult, number: int, workaround: Workaround, in_text_too: bool) -> Card:
    name, cost, reach = f"{number}. {workaround.change}", _cost(workaround), _reach(search, workaround)
    title = ByFormat(
        html=(Badge("works", "good"), " ", strong(name), " ", dim(_cost_and_reach(search, workaround))),
        text=f"{name} ({cost}). {reach}",
    )
    where = "before" if workaround.before_import else "right after"
    to_paste: list[Block] = [
        Paragraph(prose(f"Paste it {where} `import torch`."), dim=True),
        CodeBox(workaround.snippet, language="python"),
    ]
    if not in_text_too:
        to_paste = [in_html(*to_paste)]
    notes = in_html(*(Paragraph(note, dim=True) for note in workaround.result.notes))
    return Card(title, [*to_paste, notes], is_open=number == 1)


def _for_issue(search: SearchResult) -> list[Block]:
    """Return every change in one table, and the snippet of the best."""
    rows = [(works.change, "works", _cost_and_reach(search, works)) for works in search.workarounds]
    rows += [(tried.change, tried.verdict, _why_not(tried)) for tried in search.failed]
    blocks: list[Block] = [Table(("change", "outcome", "cost, or what went wrong"), rows)]
    if search.workarounds and len(snippet := search.workarounds[0].snippet) <= LONGEST_SNIPPET_IN_ISSUE:
        blocks.append(Folded("The first one", [CodeBox(snippet, language="python")]))
    return blocks


def _reach(search: SearchResult, workaround: Workaround) -> str:
    """Return what a workaround does for the run's other findings, if there are any."""
    others, left = count(len(search.others), "other finding"), workaround.leaves
    if left:
        return f"It leaves {len(left)} of the run's {others} unmended, such as {left[0].label()}."
    return f"It also mends the run's {others}." if search.others else ""


def _cost(workaround: Workaround) -> str:
    if workaround.median_us is None:
        return "not timed"
    relative = f", {two_digits(workaround.cost)}x the time without it" if workaround.cost else ""
    return f"{duration(workaround.median_us)} a call{relative}"


def _cost_and_reach(search: SearchResult, workaround: Workaround) -> str:
    return ". ".join(filter(None, (_cost(workaround), _reach(search, workaround))))


def _why_not(tried: Workaround) -> str:
    """Return why a change is not offered."""
    if tried.verdict == "pass":
        return f"not faster beyond the noise: {_cost(tried)}"
    return tried.result.message
