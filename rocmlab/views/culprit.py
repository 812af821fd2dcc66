"""A culprit in a hobbyist's words: what the call did, and where the program makes it."""

from __future__ import annotations

import re

from rocmlab.investigation.recording.call_summary import CallSummary, OperatorTime
from rocmlab.investigation.recording.culprits import Culprit, Growth
from rocmlab.investigation.serving.nodes import ADD_ONS, Node
from rocmlab.model.result import IN_SEARCH, leading_check
from rocmlab.model.words import join_words
from rocmlab.model.work_kinds import COMPILED, EXTENSION, GRAPH, TRITON
from rocmlab.views import layers
from rocmlab.views.headlines import LONG_SEARCH
from rocmlab.views.phrases import as_sentence, count, duration_of_seconds, magnitude, op_name

LATER_WORK_UNCHECKED = "What the program would have done later was not checked."
_WORK_NAMES = {
    COMPILED: "the compiled function {}",
    TRITON: "the Triton kernel {}",
    EXTENSION: "the extension's function {}",
    GRAPH: "the replay of a GPU graph",
}
_MOST_ON_THE_WAY, _MOST_OWN_OUTPUTS = 6, 8


def what_happened(culprit: Culprit, calls: CallSummary) -> str:
    """Return what a culprit did, as a sentence without its full stop."""
    if culprit.how == "compile":
        return "It fails when torch.compile compiles it, and works when it does not"
    if culprit.how in ("coarse", "parts"):
        return layers.what_parted(culprit)
    did = _takes_long(calls.times) if culprit.how == "slow" else _failure(culprit)
    return capitalised(f"{_subject(culprit)} {did}")


def call_site(culprit: Culprit, private: bool = False) -> str:
    """Return where a culprit is called: its line or node, its layer, and what else is needed to find it.

    With `private`, it has the node's title and model file, which the user has chosen.
    """
    site, node = culprit.site, culprit.node
    layer = ""
    if site.module:
        layer = f"{'layer' if site.module.isdigit() else 'the layer'} {site.module} ({site.kind})"
    elif site.kind:
        layer = f"the model {site.kind}"
    if node:
        parts = [", in ".join(filter(None, (_node_name(node, private), layer)))]
        if ADD_ONS in site.own_line:
            parts.append(f"reached from {site.own_line}")
    else:
        parts = [", in ".join(filter(None, (site.line, layer)))]
        if site.own_line not in ("", site.line):
            parts.append(f"reached from {site.own_line}")
    if culprit.rank:
        parts.append(f"on rank {culprit.rank}")
    if culprit.repeat > 1:
        parts.append(f"in call {culprit.repeat:,} of this shape")
    return ", ".join(filter(None, parts))


def work_remarks(culprit: Culprit) -> list[str]:
    """Return what more is known of where a stray write, or a graph's wrong result, came about."""
    facts = culprit.facts
    if culprit.how == "stray":
        after = f"after {facts['intact_after']} and " if facts["intact_after"] else ""
        return [
            f"That tensor was intact {after}just before the call at {culprit.site.line}, and changed just "
            "after it. So that call writes out of bounds, or to a wrong address."
        ]
    if culprit.work == GRAPH and facts:
        return [
            f"The graph was captured at {facts['captured_at']}. Outside it, its calls give other numbers, "
            f"first in the result of {facts['result_of']} at {facts['result_line']}."
        ]
    return []


def _node_name(node: Node, private: bool) -> str:
    name = f"the node {node.title if private else node.kind} (#{node.id})"
    if private and node.model_files:
        return f"{name}, with {join_words(node.model_files, 'and')}"
    return name


def culprit_sentence(culprit: Culprit, calls: CallSummary) -> str:
    """Return what a culprit did and where, as one sentence."""
    return as_sentence(", at ".join(filter(None, (what_happened(culprit, calls), call_site(culprit)))))


def growth_remarks(growth: Growth) -> list[str]:
    """Return how the values grew on their way to a NaN or an infinity."""
    remarks = []
    if growth.trail:
        trail = " > ".join(f"{name} {magnitude(size)}" for name, size in growth.trail[-_MOST_ON_THE_WAY:])
        remarks.append(f"The largest values on the way there: {trail}.")
    if growth.history:
        history = " > ".join(map(magnitude, growth.history[-_MOST_OWN_OUTPUTS:]))
        remarks.append(f"Its own last outputs: {history} > {nonfinite_name(growth)}.")
    return remarks


def nonfinite_name(growth: Growth | None) -> str:
    return "NaN" if growth and growth.nan else "infinity"


def capitalised(text: str) -> str:
    """Return text with a capital letter first, unless it starts with a dotted name such as aten.mm."""
    return text if re.match(r"\w+\.\w", text) else text[:1].upper() + text[1:]


def _subject(culprit: Culprit) -> str:
    if culprit.work in _WORK_NAMES:
        name = _WORK_NAMES[culprit.work].format(culprit.op)
    elif culprit.work:
        name = f"the custom operator {'::'.join(culprit.op.split('.')[:2])}"
    else:
        name = op_name(culprit.op)
    dtype = culprit.result.case.get("dtype") if culprit.result else ""
    if dtype and culprit.how not in ("slow", "misuse") and culprit.work not in _WORK_NAMES:
        name += f" in {dtype}"
    return f"the backward pass of {name}" if culprit.backward else name


def _failure(culprit: Culprit) -> str:
    """Return how a culprit fails, in words that follow its name."""
    if culprit.how == "wrong":
        return _gives_wrong_numbers(culprit)
    growth, message = culprit.growth or Growth(), culprit.message
    in_kernel_search = culprit.result and culprit.result.details.get(IN_SEARCH)
    failures = {
        "crash": f"crashes: {message}",
        "timeout": LONG_SEARCH if in_kernel_search else "hangs",
        "error": f"fails: {message}" if culprit.work else f"fails on valid input: {message}",
        "stray": message,
        "misuse": f"was given input that it cannot take: {message}",
        "memory": f"ran out of memory: {message}",
        "overflow": f"overflows: the true value is {magnitude(growth.true or 0)}, "
        f"and {growth.dtype} ends at {magnitude(growth.limit or 0)}",
        "mathematics": f"gives {nonfinite_name(growth)}, and so does exact arithmetic, as in 0 / 0 or log(0)",
        "underflow": "divides by zero in the optimizer, whose state and eps underflow float16",
        "given": "was handed a NaN that no watched operator had made",
        "swallowed": "took in a NaN and returned ordinary numbers, which mean nothing",
    }
    return failures.get(
        culprit.how, f"gave the first {nonfinite_name(growth)}, and that call could not be judged"
    )


def _gives_wrong_numbers(culprit: Culprit) -> str:
    if culprit.growth:
        return f"gives {nonfinite_name(culprit.growth)}, though the right answer is an ordinary number"
    check = leading_check(culprit.result.checks) if culprit.result and culprit.result.checks else None
    if check and " where " in check.note:
        return f"gives wrong numbers, such as {_rounded(check.note)}"
    return "gives wrong numbers"


def _rounded(note: str) -> str:
    """Return a check's note, "A where B ...", with numbers of four digits if A and B still differ then."""
    short = re.sub(r"-?\d+\.\d+(e[-+]\d+)?", lambda match: f"{float(match[0]):.4g}", note)
    return short if len(set(short.split()[:3:2])) == 2 else note


def _takes_long(times: list[OperatorTime]) -> str:
    """Return how long the slowest operator takes, which is the first of `times`."""
    slowest = times[0]
    share = slowest.total_s / (sum(time.total_s for time in times) or 1)
    text = f"takes {share:.0%} of the time in operators, {duration_of_seconds(slowest.total_s)}"
    if slowest.first_s > slowest.later_s:
        first_calls, shapes = duration_of_seconds(slowest.first_s), count(slowest.shapes, "shape")
        return f"{text}; {first_calls} of that is the first call of each of {shapes}"
    return f"{text} in {count(slowest.calls, 'call')}"
