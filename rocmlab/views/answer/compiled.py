"""What an answer says of a wrong compiled region: its lines, and the part of the compiler at fault."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from rocmlab.investigation.investigate.answer import Answer
from rocmlab.investigation.investigate.compiled_search import CompiledFindings
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.model import narrowing as record
from rocmlab.model.call import Site
from rocmlab.model.narrowing import Narrowing
from rocmlab.model.words import join_words
from rocmlab.views.blocks import Badge, Block, Inline, Paragraph, Stack, Table, in_html, monospace
from rocmlab.views.culprit import call_site
from rocmlab.views.phrases import count
from rocmlab.views.view import LAB_ONLY

MOST_LINES, MOST_OPERATIONS, MOST_FUNCTIONS, MOST_RESULTS = 8, 8, 3, 3
_STAGES = {
    record.DYNAMO: "Dynamo",
    record.AOT_AUTOGRAD: "AOTAutograd",
    record.DECOMPOSITIONS: "Decompositions",
    record.INDUCTOR: "Inductor",
}
_SHOWN_AS = {record.PARTITIONER: record.DECOMPOSITIONS, record.GUARDS: record.DYNAMO}
_CAUSES = {
    record.DYNAMO: "Dynamo turns the function into a graph that does something else",
    record.GUARDS: "Dynamo used code that it had compiled for an earlier call, which does not fit this one",
    record.CACHE: "The compiler took code from its cache that does not fit this call",
    record.AOT_AUTOGRAD: "AOTAutograd rewrites the graph wrongly",
    record.PARTITIONER: "It goes wrong as AOTAutograd decomposes the graph, or splits off its backward",
    record.INDUCTOR: "It goes wrong in inductor",
    record.BACKEND: "It is right with torch's own backends up to aot_eager",
}
_CAUSES_BY_STEP = {
    record.PASS: "It goes wrong with inductor's pass {}",
    record.DECOMPOSITION: "The compiler's decomposition of {} is wrong",
    record.LOWERING: "It goes wrong in the code that inductor generates for {}, or fuses with that",
    record.SETTING: "It goes wrong in {stage}, and depends on its setting {}",
}


def findings_of(answer: Answer) -> CompiledFindings | None:
    """Return what is known of the culprit, if that is a wrong compiled region."""
    return answer.narrowed if isinstance(answer.narrowed, CompiledFindings) else None


def listed_lines(places: tuple[str, ...]) -> str:
    """Return places such as `a.py:6` and `a.py:7` as words, with each file named once."""
    parts = []
    for file, group in itertools.groupby(places[:MOST_LINES], lambda place: place.rstrip("0123456789")):
        parts.append(file + join_words([place.removeprefix(file) for place in group], "and"))
    more = len(places) - MOST_LINES
    return "; ".join(parts) + (f"; and {count(more, 'more line')}" if more > 0 else "")


def compiled_place(found: CompiledFindings, culprit: Culprit) -> str:
    """Return the lines that the fault needs, their functions, and which call it was."""
    functions = dict.fromkeys(line.function for line in found.narrowing.lines if line.function)
    parts = [listed_lines(found.lines)]
    if functions:
        names = [name.rpartition("<locals>.")[2] for name in functions]
        parts.append(f"in {join_words(names[:MOST_FUNCTIONS], 'and')}")
    # The region's own site adds nothing but the way there.
    site = Site(
        own_line=culprit.site.own_line * (culprit.site.own_line != culprit.site.line), node=culprit.site.node
    )
    return ", ".join(filter(None, (*parts, call_site(replace(culprit, site=site), private=True))))


def cause_sentence(known: Narrowing) -> str:
    """Return the part of the compiler that is at fault, as a sentence without its full stop, or nothing."""
    if known.step:
        stage = "inductor" if known.stage == record.INDUCTOR else "AOTAutograd"
        return _CAUSES_BY_STEP[known.step_kind].format(known.step, stage=stage)
    return _CAUSES.get(known.stage, "")


def compiled_blame(found: CompiledFindings) -> str:
    """Return whose fault it is, and in which part of the compiler."""
    known = found.narrowing
    whose = "torch.compile's, not your program's"
    if known.stage == record.BACKEND:
        whose = "The backend's that the program gives to torch.compile"
    elif found.needs_program:
        whose = "torch.compile's, unless the program or one of its libraries has changed the compiler"
    alone = "It fails with torch alone too" if found.script else ""
    return ". ".join(filter(None, (whose, cause_sentence(known), alone)))


def narrowing_remarks(found: CompiledFindings) -> Iterator[str]:
    """Yield how far the fault was narrowed down, and what it needs."""
    known = found.narrowing
    if known.needed:
        names = [
            name if times == 1 else f"{name} ({times} times)" for name, times in Counter(known.needed).items()
        ]
        listed = f": {join_words(names, 'and')}" if len(names) <= MOST_OPERATIONS else ""
        if len(known.needed) < known.operations:
            yield f"The fault needs {len(known.needed):,} of its {known.operations:,} operations{listed}."
        else:
            yield f"The fault needs its whole graph, of {count(known.operations, 'operation')}{listed}."
    if known.needs_earlier_calls:
        yield "That call is right if it is the first, and wrong after the earlier ones."
    if known.needs_dynamic_shapes:
        yield "It is right when it is compiled for fixed shapes."
    if 0 < known.failures < known.repeats:
        yield f"It is not always wrong: {known.failures} of {known.repeats} repeats of that call were."
    elif known.repeats and not (known.failures or known.stage):
        yield f"On copies of its inputs, that call was right in all {known.repeats} repeats."
    if found.cut_short:
        how_far = " to the end" if known.stage or known.lines else ""
        yield f"The fault was not narrowed down{how_far}: {found.cut_short}."


def compiled_remarks(found: CompiledFindings) -> Iterator[str]:
    """Yield the `narrowing_remarks`, and what its user must know of repro.py."""
    if names := [name for name in found.wrong_results if name != "output"]:
        others = [f"{len(names) - MOST_RESULTS:,} more"] * (len(names) > MOST_RESULTS)
        yield f"Wrong after that call: {join_words([*names[:MOST_RESULTS], *others], 'and')}."
    yield from narrowing_remarks(found)
    if found.script_is_private:
        yield "repro.py holds parts of your program, so issue.md and report.html leave it out."
    elif found.no_script:
        yield f"There is no repro.py: {found.no_script}."


def stage_strip(known: Narrowing) -> Inline:
    """Return the stages in their order: those that are right, the one at fault, and those after it."""
    at_fault = list(_STAGES).index(_SHOWN_AS.get(known.stage, known.stage))
    parts: list[Inline] = []
    for place, name in enumerate(_STAGES.values()):
        tone, word = ("good", "right") if place < at_fault else ("bad", "wrong")
        parts += [Badge(f"{name}: {word}", tone, "") if place <= at_fault else name, " → "]
    return tuple(parts[:-1])


def compiled_blocks(answer: Answer) -> Iterator[Block]:
    """Yield the stages, and the source of the lines. A page that is shared leaves that source out."""
    if not (found := findings_of(answer)):
        return
    known = found.narrowing
    if _SHOWN_AS.get(known.stage, known.stage) in _STAGES:
        yield in_html(Paragraph(stage_strip(known)))
    rows = [(line.place, monospace(line.text)) for line in known.lines[:MOST_LINES] if line.text]
    if rows:
        yield Stack([Table(("line", "source"), rows, scrolls=False, plain_titles="none")], css=LAB_ONLY)
