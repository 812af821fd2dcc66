"""From a log to its diagnosis."""

from __future__ import annotations

from rocmlab.diagnosis import causes
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.reader import Source, read_log
from rocmlab.diagnosis.result import Diagnosis
from rocmlab.diagnosis.scan import scan


def diagnose_log(source: Source, known: Facts | None = None) -> Diagnosis:
    """Diagnose anything that `read_log` takes. What is `known` overrides what the log says."""
    known = known or Facts()
    scanned = scan(read_log(source), causes.phrases())
    facts = known.over(scanned.facts)
    findings = () if known.platform == "other-gpu" else causes.causes(scanned.hits, facts)
    cited = [lines for finding in findings for lines in finding.evidence]
    unexplained = (e for e in scanned.errors if not any(e in lines or lines in e for lines in cited))
    explained = any(finding.severity == "error" for finding in findings)
    return Diagnosis(facts, findings, None if explained else next(unexplained, None), empty=scanned.empty)


def diagnose_text(text: str, known: Facts | None = None) -> Diagnosis:
    return diagnose_log(text, known)
