"""Two runs that were compared layer by layer, in words: where they part, and what that means."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rocmlab.investigation.analysis import layer_comparison as layers
from rocmlab.investigation.analysis.layer_comparison import LayerComparison, Parting
from rocmlab.investigation.investigate.compared_runs import COARSE, ComparedRuns
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.model.layer_trace import UPDATED
from rocmlab.model.words import join_words, spell_option
from rocmlab.views.phrases import count

_WHY = {
    layers.CHOICE: "a sample, a tie or a rounding goes the other way",
    layers.DRAWN: "they draw different random numbers",
    layers.INPUT: "they are given different numbers",
    layers.DRIFT: "rounding has added up, with no one layer to blame",
}


def percent(difference: float) -> str:
    """Return a difference as a share of the tensor's size."""
    if difference < 1e-4:
        return "less than 0.01%"
    return f"{100 * difference:.0f}%" if difference >= 0.095 else f"{100 * difference:.2g}%"


def _differences(fed: float, difference: float) -> str:
    inputs = f"agree to {percent(fed)}" if fed >= 1e-4 else "agree"
    return f"its inputs {inputs}, and its output differs by {percent(difference)}"


def place_of(parting: Parting) -> str:
    """Return a parting's call, its line and its layer."""
    tensor, site = parting.tensor, parting.tensor.step.site
    name = f"the backward pass of {tensor.step.name}" if tensor.step.backward else tensor.step.name
    layer = site.module and f"the layer {site.module}"
    where = ", in ".join(filter(None, (site.line, layer or site.kind)))
    turn = f", on pass {tensor.turn:,}" if tensor.turn > 1 else ""
    return f"{name} at {where}{turn}" if where else f"{name}{turn}"


def comparison_sentence(comparison: LayerComparison) -> str:
    """Return how much of two runs agrees, where they part, and what could not be compared after that."""
    agreeing, computed, largest = comparison.agreeing, comparison.computed, comparison.largest_agreeing
    within = f"agree to within {percent(largest)}" if largest >= 1e-4 else "agree"
    of_all = (
        f"all {count(computed, 'tensor')}"
        if agreeing == computed
        else f"{agreeing:,} of {computed:,} tensors"
    )
    text = f"Against {comparison.other}: {of_all} {within}."
    if fault := comparison.fault:
        return f"{text} The runs part in {place_of(fault)}: {_differences(fault.fed, fault.difference)}."
    if parting := comparison.lasting_parting:
        why = _WHY.get(parting.why, "one call makes a difference much larger, but no result shows it")
        text += f" The runs part in {place_of(parting)}, where {why}."
        if parting.why != layers.INPUT:
            text += " Healthy runs do that too."
        finite = (difference for difference in comparison.results.values() if difference < math.inf)
        if parting.why == layers.DRIFT and (worst := max(finite, default=0.0)) > largest:
            text += f" Its results differ by up to {percent(worst)}."
        return f"{text} What follows from that could not be compared."
    if len(comparison.tensors) > agreeing:
        text += f" No result shows the difference of {count(len(comparison.tensors) - agreeing, 'tensor')}."
    if unmatched := computed - len(comparison.tensors):
        text += f" The other run has nothing like {count(unmatched, 'tensor')}."
    return text


def comparison_remarks(compared: ComparedRuns | None) -> list[str]:
    """Return a sentence for each comparison of an investigation."""
    if not compared:
        return []
    remarks = [comparison_sentence(comparison) for comparison in compared.comparisons]
    said = {comparison.gap for comparison in compared.comparisons}
    remarks += [f"{gap[:1].upper()}{gap[1:]}." for gap in compared.gaps if gap not in said]
    if compared.with_fix:
        remarks.append(f"With the workaround, a{comparison_sentence(compared.with_fix)[1:]}")
    return remarks


def compared_with(compared: ComparedRuns | None) -> str:
    """Return the sentence of an answer's last line that names the other runs, or nothing."""
    if not (compared and compared.comparisons):
        return ""
    return f"Compared layer by layer with {join_words((c.other for c in compared.comparisons), 'and')}"


def what_parted(culprit: Culprit) -> str:
    """Return what the culprit of a comparison did, as a sentence without its full stop."""
    facts = culprit.facts
    name = f"the backward pass of {culprit.op}" if culprit.backward else culprit.op
    differences = _differences(facts["inputs_differ"], facts["output_differs"])
    if culprit.how != COARSE:
        return f"The result of {name} is not that of {facts['other']}: {differences}"
    dtype = facts["dtype"]
    result = f"results that are {percent(facts['result_differs'])} off"
    if facts["role"] == UPDATED:
        return f"The optimizer's steps are lost in weights of {dtype}, which gives {result} against float32"
    return f"Rounding to {dtype} spoils {name}, and gives {result}. Against float32, {differences}"


def who_parted(culprit: Culprit) -> str:
    """Return whose fault it is that two runs part at a call which no judge has found wrong."""
    if culprit.facts["against"] == layers.REPEAT:
        return (
            "Not known. With the same inputs that call gives different results, so suspect a race or memory"
        )
    if culprit.facts["is_right_here"]:
        return "Not this run's, it seems: here that call agrees with float64. Investigate the other one"
    return "Not known: one of the two runs is wrong there, and that call could not be judged"


def advice_on_parting(culprit: Culprit) -> str:
    """Return what to do about such a call."""
    if culprit.facts["against"] == layers.REPEAT:
        return "Report that call to its authors, with this answer's layer trace"
    return f"Investigate the other run with {spell_option('against')} and this answer's layer trace"


def advice_if_still_wrong(compared: ComparedRuns | None) -> str:
    """Return what to do about a program in which nothing was found, if its result is wrong all the same."""
    if not compared:
        return (
            f"Nothing. If its result is still wrong, investigate it with {spell_option('wrong', True)}, "
            "which compares whole runs"
        )
    if compared.gaps and any(comparison.fault for comparison in compared.comparisons):
        return "Investigate it with its dtype set to float32, which is not right either"
    if compared.gaps:
        return "Give every run the same inputs, and a task that is small enough to run in float32"
    if any(comparison.kind == layers.ELSEWHERE for comparison in compared.comparisons):
        return "Nothing. If the result is still wrong, look at the model and its data"
    return (
        "Nothing. If the result is still wrong, look at the model and its data, or compare it with a machine "
        f"where it is right: {spell_option('against')} takes that one's layer trace"
    )


def comparisons_as_json(comparisons: Sequence[LayerComparison]) -> list[dict[str, Any]]:
    """Return comparisons as an answer's JSON has them."""
    entries = []
    for comparison in comparisons:
        parting, parts = comparison.fault or comparison.lasting_parting, None
        if parting:
            step = parting.tensor.step
            parts = {
                "why": parting.why,
                "op": step.name,
                "line": step.site.line,
                "module": step.site.module,
                "backward": step.backward,
                "pass": parting.tensor.turn,
                "inputs_differ": parting.fed if parting.fed < math.inf else None,
                "output_differs": parting.difference if parting.difference < math.inf else None,
            }
        counts = {"tensors": comparison.computed, "agreeing": comparison.agreeing}
        entries.append({"against": comparison.kind, "other": comparison.other, **counts, "parts": parts})
    return entries
