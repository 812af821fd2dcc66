"""From a log to its diagnosis."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.diagnosis import causes
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Finding
from rocmlab.diagnosis.reader import Source, read_log
from rocmlab.diagnosis.result import Diagnosis
from rocmlab.diagnosis.scan import is_quoted, scan
from rocmlab.diagnosis.symptoms import symptom
from rocmlab.diagnosis.symptoms.catalog import ORIGIN, PLAIN
from rocmlab.diagnosis.symptoms.signs import Sighting, SignReader


def _is_cited(line: str, findings: Sequence[Finding]) -> bool:
    return is_quoted(line, (lines for finding in findings for lines in finding.evidence))


def _errors(errors: tuple[str, ...], seen: Sighting | None) -> tuple[str, ...]:
    """A kernel's log or a server's has many errors that do no harm, before the GPU's."""
    if seen is None or seen.mild or seen.score < PLAIN:
        return errors
    return (seen.lines, *errors) if seen.score >= ORIGIN else (*errors, seen.lines)


def diagnose_log(source: Source, known: Facts | None = None) -> Diagnosis:
    """Diagnose anything that `read_log` takes. What is `known` overrides what the log says."""
    known = known or Facts()
    signs = SignReader()
    scanned = scan(read_log(source), (*causes.phrases(), *symptom.phrases()), signs.feed)
    facts = known.over(scanned.facts)
    findings = () if known.platform == "other-gpu" else causes.causes(scanned.hits, facts)
    warnings = [finding for finding in findings if finding.severity == "warning"]
    ranked = signs.ranked(scanned.errors, "amd" if findings else facts.platform)
    # Some harmless messages call themselves errors.
    seen = next((one for one in ranked if one.score >= PLAIN or not _is_cited(one.lines, warnings)), None)
    unexplained = (error for error in _errors(scanned.errors, seen) if not _is_cited(error, findings))
    explained = any(finding.severity == "error" for finding in findings)
    return Diagnosis(
        facts,
        findings,
        None if explained else next(unexplained, None),
        empty=scanned.empty,
        symptom=symptom.symptom_for(seen, scanned.hits, facts, signs.ending) if seen else None,
    )


def diagnose_text(text: str, known: Facts | None = None) -> Diagnosis:
    return diagnose_log(text, known)
