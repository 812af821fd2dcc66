import os
import subprocess
import sys

import pytest

from tests.cli.terminal import ROCMLAB, Terminal

LONG = "word " * 40 + "end"
TABLE = f"""
from rocmlab.views.as_text import print_blocks
from rocmlab.views.blocks import Badge, Column, Table
hostile = "[bold]x[/] :smile: \\x1b[2J\\n\\u8bad"
columns = [Column("verdict"), Column("case", wraps=True), Column("empty"), Column("time", figures=True)]
rows = [(Badge("wrong", "bad"), hostile, "", "12 \\u00b5s"), ("pass", {LONG!r}, "", "1.25 ms")]
print_blocks([Table(columns, rows, plain_titles="none")])
"""


def shown(folder, columns):
    with Terminal([sys.executable, "-c", TABLE], folder, columns) as terminal:
        assert terminal.ends() == 0
        return terminal.lines


@pytest.mark.quick
def test_a_terminal_gets_a_table_that_fits_with_its_text_as_text(tmp_path):
    lines = shown(tmp_path, 60)
    assert max(map(len, lines)) <= 60
    assert lines[0].split() == ["verdict", "case", "time"]
    assert lines[2].split() == ["wrong", "[bold]x[/]", ":smile:", "?[2J", "训", "12", "us"]
    assert " ".join(lines).count("word") == 40


def test_a_terminal_that_is_too_narrow_loses_nothing(tmp_path):
    assert shown(tmp_path, 20)[1].split() == ["pass", *LONG.split(), "1.25", "ms"]


def test_a_windows_pipe_gets_each_row_on_one_line_of_ascii():
    env = {**os.environ, "PYTHONIOENCODING": "cp1252", "COLUMNS": "40", "FORCE_COLOR": "1"}
    printed = subprocess.run([sys.executable, "-c", TABLE], env=env, capture_output=True, check=True).stdout
    first, second = printed.decode("ascii").splitlines()
    assert first.split() == ["wrong", "[bold]x[/]", ":smile:", "?[2J", "\\u8bad", "12", "us"]
    assert second == f"pass   {LONG}  1.25 ms"


def test_a_command_prints_the_same_words_to_a_terminal_and_a_pipe(cli, tmp_path):
    piped = cli("switches").stdout
    with Terminal([*ROCMLAB, "switches"], tmp_path) as terminal:
        assert terminal.ends() == 0
        assert " ".join(terminal.lines).split() == piped.split()
        assert [line for line in terminal.lines if len(line) > 80 and "/" not in line] == []
    assert any("vendor=off" in line and line.endswith("slower.") for line in piped.splitlines())
