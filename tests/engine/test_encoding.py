import io
import subprocess
import sys

import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from rocmlab.engine import log
from rocmlab.engine.child import echo_to
from rocmlab.engine.encoding import LineDecoder, decoded_lines, unicode_form

ENGLISH = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n' * 400
WINDOWS_SAYS = {
    "cp1252": "Le module spécifié est introuvable.",
    "cp850": "Ungültiger Zugriff auf das Gerät.",
    "cp1250": "Nie można odnaleźć określonego modułu.",
    "cp1251": "Отказано в доступе к файлу.",
    "cp866": "Системе не удается найти указанный путь.",
    "gbk": "系统找不到指定的文件。",
    "cp932": "指定されたファイルが見つかりません。",
    "cp949": "지정된 파일을 찾을 수 없습니다.",
}
SEEDED = settings(max_examples=150, deadline=None, database=None)


@pytest.mark.parametrize(("page", "message"), WINDOWS_SAYS.items())
def test_one_line_in_a_code_page_after_much_english_and_utf8(page, message):
    before, line = f"{ENGLISH}50%|████ | ✓\n", f"\x1b[31mOSError\x1b[0m: [WinError 2] {message} C:\\a.dll\n"
    assert decoded_lines(before.encode() + line.encode(page)) == before + line


def test_a_long_log_in_a_code_page():
    text = "".join(f"{step}: {WINDOWS_SAYS['gbk']}\n" for step in range(500))
    assert decoded_lines(text.encode("gbk")) == text


@seed(1)
@SEEDED
@given(st.text(), st.integers(1, 9))
@example("#coding=cp1252é\n<meta\xa0charset=gbk>\n\ufeffé\nBMé\n", 99)
def test_valid_utf8_is_never_changed_wherever_it_is_split(text, size):
    data, decoder = text.encode(), LineDecoder()
    pieces = [decoder.decode(data[at : at + size]) for at in range(0, len(data), size)]
    assert "".join(pieces) + decoder.decode(b"", final=True) == text


@pytest.mark.parametrize("lines", [1, 300])
def test_a_damaged_byte_costs_no_other_line(lines):
    whole = "".join(f"{step} Иван ✓\n" for step in range(lines))
    text = decoded_lines(b"\xff\n" + whole.encode() + "██".encode()[:-1])
    assert text.partition("\n")[2] == f"{whole}█\ufffd"


@seed(2)
@SEEDED
@given(st.integers(0, 70), st.binary(max_size=1) | st.integers(1, 99).map(bytes))
def test_a_damaged_header_is_not_taken_for_utf16(at, damage):
    header = b'{"format": 1, "created": "2026-01-02T03:04:05+00:00", "planned": 3, "machine": {}}'
    assert unicode_form(header[:at] + damage + header[at:]) == "utf-8"


@pytest.mark.quick
def test_a_line_in_the_code_page_is_read_beside_one_in_utf8():
    assert log.decoded("José\r\n".encode("cp1252") + "✓\n".encode()) == "José\n✓\n"


def test_a_notebook_shows_a_program_that_writes_in_the_code_page():
    shown = io.StringIO()
    show = echo_to(shown)
    for data in ("Accès refusé\n".encode("cp1252"), b"\xe2\x9c", b"\x93\n"):
        show(data)
    assert shown.getvalue() == "Accès refusé\n✓\n"


@pytest.mark.parametrize("shift", range(3))
def test_a_log_that_is_shortened_inside_a_character_keeps_the_others(shift):
    text = log.LogReader(io.BytesIO(("." * shift + "█" * 40_000 + "." * shift).encode())).take()
    head, _, tail = text.split("\n")
    assert set(head + tail) <= set(".█\ufffd")


def test_plain_text_loads_neither_library():
    code = """
import sys, rocmlab, rocmlab.cli.main
rocmlab.cli.main.build()
rocmlab.diagnose(b"HIP out of memory")
assert not {"chardet", "ijson"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.quick
def test_a_shortened_log_splits_at_its_gap():
    text = log.LogReader(io.BytesIO(b"first\n" + b"middle\n" * 20_000 + b"last\n")).take()
    head, tail = log.head_and_tail(text)
    assert set(head.split()) == {"first", "middle"} and tail.endswith("middle\nlast\n")
    assert "left out" not in tail and log.head_and_tail("whole\n") == ("whole\n", "")
