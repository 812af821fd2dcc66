"""The ways in which a log is mangled on its way to us."""

import gzip
import html
import json
import re
import textwrap


def each_line(change):
    return lambda text: "".join(change(number, line) + "\n" for number, line in enumerate(text.splitlines()))


def prefixed(prefix):
    return each_line(lambda number, line: prefix.format(n=number % 60) + line)


def hard_wrapped(width):
    return each_line(lambda _, line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


def notebook(text, kind="error"):
    output = {
        "error": {"ename": "Error", "evalue": "", "output_type": "error", "traceback": text.splitlines()},
        "stream": {"name": "stderr", "output_type": "stream", "text": text.splitlines(keepends=True)},
    }[kind]
    cell = {"cell_type": "code", "metadata": {}, "outputs": [output], "source": ["train()"]}
    return json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}, indent=1)


PREFIXES = {
    "actions": prefixed("2026-01-02T03:04:{n:02}.1234567Z "),
    "logging": prefixed("2026-01-02 03:04:{n:02},123 - ERROR - "),
    "bracketed": prefixed("[2026-01-02 03:04:{n:02}] "),
    "clock": prefixed("[03:04:{n:02}] "),
    "syslog": prefixed("Jan  2 03:04:{n:02} node7 python[991]: "),
    "rank": prefixed("[rank3]: "),
    "mpi": prefixed("[1,0]<stderr>:"),
    "ray": prefixed("(Worker pid=77) ERROR 01-02 03:04:{n:02} [core.py:9] "),
    "docker": prefixed("#12 {n}.47 "),
    "quoted": prefixed("> "),
}
SHARED_PREFIXES = {  # recognised only where several lines have them
    "srun": prefixed("3: "),
    "compose": prefixed("web-1  | "),
    "nix": prefixed("python3.12-torch> "),
    "tagged": prefixed("[Warning] [Backend-0/STDERR] "),
}
TEXT_FORMS = {
    **PREFIXES,
    **SHARED_PREFIXES,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "coloured": lambda text: re.sub(r"[\w']{5,}", "\x1b[1;31m\\g<0>\x1b[0m", text),
    "coloured-without-escape": lambda text: re.sub(r"[\w']{5,}", "[1;31m\\g<0>[0m", text),
    "fenced": lambda text: f"It fails:\n```text\n{text}```\n",
    "entities": html.escape,
    "curly-quotes": lambda text: text.replace("'", "’").replace('"', "”"),
    "hard-wrapped": hard_wrapped(37),
    "word-wrapped": each_line(lambda _, line: textwrap.fill(line, 60)),
    "one-line": lambda text: " ".join(text.splitlines()),
    "no-underscores": lambda text: text.replace("_", ""),
    "notebook-error": notebook,
    "notebook-stream": lambda text: notebook(text, "stream"),
}
BYTE_FORMS = {
    **{
        encoding: lambda text, encoding=encoding: text.encode(encoding)
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")
    },
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip-utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}
