"""A notebook as a program. These use a stand-in for torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rocmlab import LabError
from rocmlab.investigation.program import fixed_py
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import program_of
from tests.programs import notebook_text

CHANGE = Change("Mend it", env={"A": "1"}, code="torch.mended += 1")


def run(*words):
    """With -S, there is no IPython."""
    return subprocess.run([sys.executable, "-B", "-S", *words], capture_output=True, text=True, cwd="work")


def test_magics_break_nothing_and_install_nothing(write):
    write("library, mended = None, 0", "work/torch.py")
    text = notebook_text(
        "!touch installed \\\n  too\n%pip install nothing\n%matplotlib inline\nword = 'b'\n%env B={word}",
        "%%bash\ntouch installed",
        "import asyncio, os, torch\nfrom IPython.display import Image, display as show\ntorch?",
        "%%time\nif True:\n    files = !ls\n    %time rest = 7 % 4",
        "rest = (rest\n% 2)\ntext = '''\n!kept'''\nawait asyncio.sleep(0)\ndisplay(text); show(rest)",
        "[torch.mended, os.environ['A'], os.environ['B'], __name__]",
        "\n1 / 0",
    )
    program = program_of(write(text, "work/a.ipynb"))
    assert program.folder == Path("work").absolute()
    assert (
        "cell 1, line 1; cell 1, line 3; cell 2, line 1; cell 3, line 3; cell 4, line 3." in program.notes[0]
    )
    ran = run(fixed_py.write("fixed.py", CHANGE, [], sys.executable, program).path)
    assert ran.stdout.splitlines() == [r"'\n!kept'", "1", "[1, '1', 'b', '__main__']"]
    assert 'File "cell 7", line 2, in <module>\n    1 / 0' in ran.stderr and ran.returncode == 1
    assert not Path("work/installed").exists()


def test_the_first_cell_waits_for_the_notebooks_own_import(write):
    write("import os; library, mended = None, int(os.environ['OWN'])", "work/torch.py")
    file = fixed_py.write(
        "fixed.py", CHANGE, [], sys.executable, program_of(write(notebook_text("1"), "a.ipynb"))
    )
    rest = "os.environ['OWN'] = '10'\nimport torch\nprint(torch.mended, os.environ['A'])"
    assert run("-c", file.kept.read_text() + rest).stdout == "11 1\n"
    assert file.advice == "Paste first_cell.py into a new first cell of a.ipynb, and restart its kernel."


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_as_windows_saves_it(write, encoding):
    Path("a.ipynb").write_text(notebook_text("x = 'é'\r\n!ls"), encoding=encoding)
    assert "cell 1, line 2" in program_of("a.ipynb").notes[0]


@pytest.mark.parametrize("text", ["", "[]", json.dumps({"worksheets": []}), notebook_text(" ")])
def test_a_file_that_is_no_notebook_with_code_is_refused(write, text):
    with pytest.raises(LabError, match=r"a\.ipynb (is not a notebook|has no code)"):
        program_of(write(text, "a.ipynb"))
