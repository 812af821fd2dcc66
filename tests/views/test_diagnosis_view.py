import pytest

from rocmlab.diagnosis.matching import diagnose_text
from rocmlab.views.diagnosis import LogDiagnosis, diagnosis_html
from tests.diagnosis.known_logs import KNOWN


@pytest.mark.parametrize("compact", [False, True])
def test_every_finding_renders_with_its_statuses_and_sources(compact):
    for log in KNOWN.values():
        diagnosis = diagnose_text(log)
        html, best = diagnosis_html(diagnosis, compact), diagnosis.findings[0]
        assert all(part in html for part in (best.id, *best.sources, *(fix.status for fix in best.fixes)))
        assert ("rl-banner" in html) != compact
        assert best.id in str(LogDiagnosis.of(diagnosis))


@pytest.mark.parametrize("error", ["HIP out of memory", "ValueError: no"])
def test_a_log_stays_text(error):
    diagnosis = diagnose_text(f"{error} <script>alert(1)</script> \x9b2J")
    assert "&lt;script&gt;" in diagnosis_html(diagnosis) and "<script>" not in diagnosis_html(diagnosis)
    assert "\x9b" not in str(LogDiagnosis.of(diagnosis))
