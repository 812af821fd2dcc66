"""Which known failures the phrases found in a log prove, best first."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rocmlab.diagnosis import memory
from rocmlab.diagnosis.catalog import Failure, Rule, catalog
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Finding, finding_for, fits
from rocmlab.diagnosis.scan import Hit
from rocmlab.knowledge.gpus import is_integrated

HIGH = 80  # from this score, the text names the cause
MEDIUM = 50  # from this one, it is the usual cause of that text; below, one of several
_MAX_EVIDENCE = 5  # quotations; more only repeat the point
_COMPILER_WARNING = re.compile(r"\d: warning: ")  # beside the point, though it may name the error's file


@dataclass(frozen=True)
class _Candidate:
    name: str
    score: int
    severity: str
    position: int
    evidence: tuple[str, ...]


def _on_this_machine(rule: Rule, facts: Facts) -> bool:
    systems = {facts.os or "unknown", "wsl" if facts.wsl else ""}
    return (
        (not rule.os or not systems.isdisjoint(rule.os))
        and fits(rule, facts)
        and (not rule.platform or (facts.platform or "unknown") in rule.platform)
        and (not rule.mixed_gpus or len(set(map(is_integrated, facts.gpus))) == 2)
    )


def _proof(rule: Rule, hits: dict[str, Hit], facts: Facts) -> list[Hit]:
    """What satisfies the rule; nothing if it does not hold."""
    groups = [[hits[text] for text in group if text in hits] for group in (rule.any, *rule.also)]
    if not all(groups) or any(text in hits for text in rule.unless) or not _on_this_machine(rule, facts):
        return []
    if rule.nearby and not any(re.search(rule.nearby, hit.context.replace("\n", "")) for hit in groups[0]):
        return []
    if rule.memory and memory.shortage_in(hits) not in rule.memory:
        return []
    return [*groups[0], *(group[0] for group in groups[1:])]


def _evidence(proof: list[Hit]) -> tuple[str, ...]:
    """The line that shows the failure, and then the others in the log's order."""
    quoted = proof[:1]
    for hit in proof[1:]:
        repeats = any(hit.lines in other.lines or abs(hit.position - other.position) < 2 for other in quoted)
        if not repeats and not _COMPILER_WARNING.search(hit.lines):
            quoted.append(hit)
    others = sorted(quoted[1:_MAX_EVIDENCE], key=lambda hit: hit.position)
    return tuple(hit.lines for hit in (quoted[0], *others))


def _candidate(name: str, failure: Failure, hits: dict[str, Hit], facts: Facts) -> _Candidate | None:
    held = [(rule, proof) for rule in failure.rules if (proof := _proof(rule, hits, facts))]
    if not held:
        return None
    held.sort(key=lambda pair: ((pair[0].severity or failure.severity) == "warning", -pair[0].score))
    best, proof = held[0]
    evidence = _evidence([hit for _, hits_of_rule in held for hit in hits_of_rule])
    return _Candidate(name, best.score, best.severity or failure.severity, proof[0].position, evidence)


def _ranked(hits: dict[str, Hit], facts: Facts) -> list[_Candidate]:
    found = [c for name, failure in catalog().items() if (c := _candidate(name, failure, hits, facts))]
    if any(c.score >= MEDIUM and c.severity == "error" for c in found):
        found = [c for c in found if c.score >= MEDIUM]  # a symptom with a known cause needs no guesses
    return sorted(found, key=lambda c: (c.severity == "warning", -c.score, c.position))


def _confidence(score: int) -> str:
    return "high" if score >= HIGH else "medium" if score >= MEDIUM else "low"


def phrases() -> list[str]:
    rules = (rule for failure in catalog().values() for rule in failure.rules)
    return [*memory.PHRASES, *(text for rule in rules for text in rule.phrases)]


def causes(hits: dict[str, Hit], facts: Facts) -> tuple[Finding, ...]:
    return tuple(
        finding_for(c.name, facts, evidence=c.evidence, confidence=_confidence(c.score), severity=c.severity)
        for c in _ranked(hits, facts)
    )
