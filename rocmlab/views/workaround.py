"""The outcome of a search for workarounds, for a notebook and for a terminal."""

from __future__ import annotations

import textwrap

from rocmlab.investigation.search.result import SearchResult, Workaround
from rocmlab.views.labels import MARKS
from rocmlab.views.summary import count, micros
from rocmlab.views.view import View, render


def headline(found: SearchResult) -> str:
    label, tried = found.case.label(), len(found.workarounds) + len(found.failed)
    if found.workarounds:
        best = found.workarounds[0]
        if found.for_speed:
            return f"{best.change}: still correct, and {cost(best)}."
        verb = "works" if len(found.workarounds) == 1 else "work"
        which = f"Least invasive{' that mends the most' if found.others else ''}: {best.change}."
        works = f"{len(found.workarounds)} of {count(tried, 'change')} {verb}."
        return f"{works} {which} {reach(found, best)}".strip()
    if found.faded:
        return (
            f"No change is proven: {label} stopped failing by itself during the search. "
            "The trials may have filled a cache of compiled kernels."
        )
    if found.stopped:
        return f"Stopped after {count(tried, 'change')}, with nothing found yet."
    if found.for_speed:
        return f"{label} is correct, and none of {count(tried, 'other setting')} is both correct and faster."
    if found.baseline and not found.reproduced:
        return f"The failure does not happen on this machine: {label} failed in {found.rate}."
    return f"Nothing works: {label} failed with each of {count(tried, 'change')}."


def reach(found: SearchResult, workaround: Workaround) -> str:
    """What it does for the run's other findings."""
    others, left = count(len(found.others), "other finding"), workaround.leaves
    if not left:
        return f"It also mends the run's {others}." if found.others else ""
    return f"It leaves {len(left)} of the run's {others} unmended, such as {left[0].label()}."


def cost(workaround: Workaround) -> str:
    if workaround.median_us is None:
        return "not timed"
    relative = f", {float(f'{workaround.cost:.2g}'):g}x the time without it" if workaround.cost else ""
    return f"{micros(workaround.median_us)} a call{relative}"


def reason(workaround: Workaround) -> str:
    """Why a change is not offered."""
    if workaround.verdict == "pass":
        return f"not faster beyond the noise: {cost(workaround)}"
    return workaround.result.message


def remarks(found: SearchResult) -> list[str]:
    baseline, label = found.baseline, found.case.label()
    lines = list(found.notes)
    if baseline and found.reproduced:
        lines.insert(0, f"Confirmed here: {label}: {baseline.message}")
    elif baseline and baseline.latency:
        lines.insert(0, f"As it is, {label} takes {micros(baseline.latency.median_us)}.")
    if found.stopped and found.workarounds:
        lines.append("The search was stopped before every change had been tried, and the failure run again.")
    return lines


def _where(workaround: Workaround) -> str:
    return f"Paste {'before' if workaround.before_import else 'right after'} `import torch`"


def terminal(found: SearchResult, *, most: int | None = None) -> str:
    """Plain text with the snippets of the first `most` workarounds. Print it with `cli.printing.say`."""
    blocks = ["\n".join((headline(found), *remarks(found)))]
    for number, workaround in enumerate(found.workarounds, 1):
        title = f"{number}. {workaround.change} ({cost(workaround)}). {reach(found, workaround)}".strip()
        shown = most is None or number <= most
        # Not indented: a snippet must survive being copied from the terminal.
        blocks.append(f"{title} {_where(workaround)}:\n\n{workaround.snippet.rstrip()}" if shown else title)
    if found.failed:
        rows = "\n".join(f"{w.change}: {w.result.shown}, {reason(w)}" for w in found.failed)
        blocks.append("Also tried:\n" + textwrap.indent(rows, "  "))
    return "\n\n".join(blocks).replace("µ", "u")


def view(found: SearchResult) -> View:
    minor = any(result.is_minor for result in [found.baseline or found.result] if result)
    unsolved = "minor" if minor else "bad"
    tone = "good" if found.workarounds else unsolved if found.reproduced and not found.stopped else "plain"
    title, machine = headline(found), str(found.machine)
    banner = render("banner.html.j2", tone=tone, headline=title, remarks=remarks(found), machines=[machine])
    body = render("workaround.html.j2", found=found, marks=MARKS, cost=cost, reach=reach, reason=reason)
    label = "workaround" if found.workarounds else ""
    return View(title, (banner + body,), found.finding, machine, minor, label=label)
