import gzip

import pytest

from rocmlab.diagnosis.matching import diagnose_text
from rocmlab.diagnosis.reader import MAX_BYTES
from rocmlab.views.diagnosis import LogDiagnosis, diagnosis_html
from rocmlab.views.paste_box import PasteBox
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


def send(box, data, *, start=0, size=None, id=1):
    message = {"id": id, "name": "a.gz", "start": start, "size": size or len(data), "shell": "cmd"}
    box._widget._handle_custom_msg(message, [memoryview(data)])


def test_the_box_joins_slices_and_ignores_stale_ones():
    box, data = PasteBox(), gzip.compress(KNOWN["miopen-workspace-warning"].encode())
    send(box, data[:9], size=len(data))
    send(box, b"stale", start=9, id=0)
    assert box.diagnosis is None
    send(box, data[9:], start=9, size=len(data))
    assert box.diagnosis.findings[0].fixes[0].commands == ('set "MIOPEN_LOG_LEVEL=3"',)
    assert box.view().finding and "a.gz" in box._widget.result


@pytest.mark.parametrize(
    ("data", "size", "reason"), [(b"\x89PNG", None, "image"), (b"a", MAX_BYTES + 1, "too large")]
)
def test_the_box_shows_a_refusal(data, size, reason):
    box = PasteBox()
    send(box, data, size=size)
    assert box.diagnosis is None and reason in box._widget.result
