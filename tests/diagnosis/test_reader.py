import bz2
import gzip
import io
import json
import lzma
import random
import re
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from rocmlab.diagnosis import reader
from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.diagnosis.phrases import SquashedText
from rocmlab.diagnosis.reader import MAX_BYTES, read_log
from rocmlab.model.errors import LabError
from tests.diagnosis.log_forms import BYTE_FORMS, PREFIXES, SHARED_PREFIXES, TEXT_FORMS, notebook

COMMANDS = "".join(f"./bin/MIOpenDriver conv -n {n} --in_d 5 -_ 1 -# 2 -! 3 -@ 1 -$ 0\n" for n in range(5))
LINE = st.text("abXY -_#!/\\\"'{},é漢", max_size=40).map("line {}.".format)
LOGS = st.lists(LINE, min_size=1, max_size=12).map(lambda lines: "\n".join(lines) + "\n")
SEEDED = settings(max_examples=60, deadline=None, database=None)


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def read(source, **options):
    return "".join(read_log(source, **options))


@pytest.mark.parametrize("form", [*PREFIXES, *SHARED_PREFIXES, "crlf", "coloured", "notebook-stream"])
@pytest.mark.quick
def test_flags_and_order_survive(form):
    assert read(TEXT_FORMS[form](COMMANDS)).rstrip("\n") == COMMANDS.rstrip("\n")


@seed(1)
@SEEDED
@given(LOGS, st.lists(st.sampled_from(list(PREFIXES)), max_size=2), st.sampled_from(list(BYTE_FORMS)))
def test_any_prefix_and_encoding_is_undone(log, prefixes, encoding):
    text = log
    for prefix in prefixes:
        text = PREFIXES[prefix](text)
    assert read(Pipe(BYTE_FORMS[encoding](text.replace("\n", "\r\n")))) == log


@seed(2)
@SEEDED
@given(LOGS, st.integers(12, 90), st.booleans())
def test_the_chunk_size_changes_nothing(log, size, in_notebook):
    text = notebook(log, "stream") if in_notebook else log.replace("\n", "\r\n")
    with mock.patch.object(reader, "CHUNK", max(size, 20) if in_notebook else size):
        assert read(text).rstrip("\n") == log.rstrip("\n")


@seed(3)
@SEEDED
@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b'{"cells": [', b"BZh91AY"]), st.binary(max_size=60))
def test_any_bytes_are_read_or_refused(start, rest):
    try:
        assert diagnose_log(start + rest).findings == ()
    except LabError as error:
        assert "\n" not in str(error)


@seed(4)
@SEEDED
@given(st.text(max_size=40), st.integers(1, 40))
def test_a_squashed_character_leads_back_to_itself(piece, copies):
    squashed = SquashedText(piece * copies)
    for offset in range(0, len(squashed.data), 7):
        assert squashed.text[squashed.origin(offset)].lower() == chr(squashed.data[offset])


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, lambda b: gzip.compress(gzip.compress(b))])
@pytest.mark.quick
def test_other_compression(compress, tmp_path):
    path = tmp_path / "a log"
    path.write_bytes(compress(COMMANDS.encode()))
    assert read(path) == COMMANDS


@pytest.mark.parametrize("first", ["first " * 7, "\x1b[31mJosé\x1b[0m " * 6, "first " * 400])
def test_utf16_appended_to_utf8(first):
    assert read(f"{first}\n".encode() + COMMANDS.encode("utf-16-le")) == read(f"{first}\n{COMMANDS}")


def test_a_code_page_that_first_shows_in_a_later_chunk():
    text = COMMANDS * 4000 + 'Отказано в доступе: "C:\\Users\\Пользователь"\n'
    assert read(text.encode("cp1251")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("zeros", [8, 4096, 2**20 + 2])
@pytest.mark.parametrize("at", [0, 20, 100, None])
def test_zeros_that_a_hard_reset_left_change_nothing(encoding, zeros, at):
    text = f"Accès refusé\n{COMMANDS}"
    data = text.encode(encoding)
    assert read(data[:at] + bytes(zeros) + data[len(data[:at]) :]) == text


TRACE = "File \"D:\\torch\\nn\\run.py\" in <module>\n\tfatal error: 'é😀' & a/b"
AS_JSON = {
    "object": lambda text: json.dumps({"error": text}),
    "dotnet": lambda text: json.dumps({"error": text}).replace("'", r"\u0027").replace(r"\"", r"\u0022"),
    "php": lambda text: json.dumps({"error": text}).replace("/", r"\/"),
    "string": json.dumps,
    "list": lambda text: json.dumps([text]),
    "indented": lambda text: json.dumps({"traceback": ["first", text, "last"]}, indent=2),
    "among-plain-lines": lambda text: f"starting\n[rank0]: got {json.dumps({'error': text})}\ndone",
    "cut": lambda text: json.dumps({"error": text + "é"})[:-4],
    "nested": lambda text: json.dumps({"body": json.dumps({"error": text})}),
    "docker": lambda text: "\n".join(
        json.dumps({"log": f"{line}\n", "stream": "stderr", "time": "2026"}, separators=(",", ":"))
        for line in text.splitlines()
    ),
}


@pytest.mark.parametrize("form", AS_JSON)
@pytest.mark.quick
def test_a_log_inside_json_is_unescaped(form):
    assert TRACE in read(AS_JSON[form](TRACE).encode())


def test_a_line_of_json_may_be_longer_than_a_chunk():
    with mock.patch.object(reader, "CHUNK", 40):
        assert TRACE * 9 in read(AS_JSON["dotnet"](TRACE * 9))


@pytest.mark.parametrize("line", [r'File "D:\torch\nn", line 1', r'"C:\temp\run.bat"', r'"at": "C:\Users\n"'])
def test_a_windows_path_is_not_an_escape(line):
    assert line in read(f"{AS_JSON['object'](TRACE)}\n{line}\n")


def test_a_notebook_gives_outputs_only_even_when_cut():
    outputs = [{"data": {"image/png": "QUJD", "text/plain": ["<Figure>"]}}, {"text": "last line"}]
    text = json.dumps({"cells": [{"source": ["# HIP out of memory"], "outputs": outputs}]})
    assert read(text).split() == ["<Figure>", "last", "line"]
    assert read(text[:-9]).split() == ["<Figure>", "last", "l"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"one\\n",', '"one\\n"'),
        ('"one\\n",', '"one\\n",\n=======\n'),
        ('"one\\n",', '"one\\n",\0\0\0\0'),
        ('"two', '\ufffd"two'),
        ("{", "```json\n{"),
        ("two", "\x1b[1mtwo\\ud83d"),
        ('"metadata": {},', '"metadata": {"loss": NaN}]],'),
    ],
)
@pytest.mark.quick
def test_a_damaged_notebook_keeps_its_outputs_without_its_code(old, new):
    text = notebook("one\ntwo\nthree\n", "stream")
    assert old in text
    assert re.findall("one|two|three|train", read(text.replace(old, new, 1))) == ["one", "two", "three"]


def test_a_saved_widget_is_not_an_output():
    state = {"_model_module": "output", "outputs": [{"output_type": "stream", "text": "an earlier run"}]}
    cells = json.loads(notebook("now", "stream"))["cells"]
    assert read(json.dumps({"cells": cells, "metadata": {"widgets": {"state": state}}})) == "now\n"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (random.Random(0).randbytes(4000), "binary"),
        (bytes(4000), "nothing but zeros"),
        (random.Random(0).randbytes(200) + bytes(20_000), "binary"),
        (b"\x89PNG\r\n", "image"),
        (b"PK\x03\x04", "zip"),
        (gzip.compress(COMMANDS.encode())[:-12], "damaged or cut"),
    ],
    ids=["random", "zeros", "sparse", "image", "zip", "cut"],
)
@pytest.mark.quick
def test_what_is_not_a_log_is_refused(data, reason):
    with pytest.raises(LabError, match=reason):
        read(data)


@pytest.mark.parametrize("wrap", [bytes, bytes.decode, Pipe, gzip.compress, lambda b: Pipe(gzip.compress(b))])
def test_too_much_is_refused_before_any_text(wrap):
    assert len(read(wrap(b"a" * 5000), limit=5000)) == 5000
    with pytest.raises(LabError, match="too large"):
        next(read_log(wrap(b"a" * 5001), limit=5000))


def test_the_limit_is_at_least_500_megabytes():
    assert MAX_BYTES >= 500 * 2**20


@pytest.mark.parametrize("start", [b"", b'{"cells": [{"outputs": [{"text": ["'])
def test_one_huge_line_needs_little_memory(tmp_path, start):
    path = tmp_path / "line.log"
    path.write_bytes(start + b"x" * 20 * 2**20 + b"HIP out of memory" + b"x" * 20 * 2**20)
    tracemalloc.start()
    try:
        (finding,) = diagnose_log(path).findings
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert finding.id == "hip-out-of-memory"
    assert peak < 20 * 2**20


def test_an_upload_is_read_under_python_3_10():
    """Its SpooledTemporaryFile has no `seekable`."""
    data = io.BytesIO(b"one line\n")
    upload = SimpleNamespace(read=data.read, seek=data.seek, tell=data.tell)
    assert "".join(read_log(upload)) == "one line\n"
