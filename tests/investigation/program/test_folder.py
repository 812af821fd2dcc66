"""A program that misses a file is told where it ran."""

import sys
from pathlib import Path

import pytest

import rocmlab
from rocmlab.engine.stop import Stop
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.cell import NotebookCell
from rocmlab.investigation.program.folder import missing_file_notes
from rocmlab.investigation.program.program import program_of
from rocmlab.investigation.search.of_program import find_workaround
from rocmlab.investigation.search.trials import PlainTrials, TrialLog

MISSING = "FileNotFoundError: [Errno 2] No such file or directory: "


@pytest.fixture
def script(write):
    write("", "project/data/x.pt")
    return write("open('data/x.pt')", "project/train.py")


@pytest.mark.parametrize(
    ("log", "beside"),
    [
        (f"{MISSING}'data/x.pt'", "data/x.pt"),
        (f"{MISSING}'data/new.pt'", "data"),
        ("FileNotFoundError: data/x.pt not found.", "data/x.pt"),  # numpy
        ("FileNotFoundError: No such file or directory: data/x.pt", "data/x.pt"),  # safetensors
        ("RuntimeError: Parent directory data does not exist.", "data"),  # torch.save
        ("FileNotFoundError: Unable to find '{here}data/x.pt'", "data/x.pt"),  # datasets
    ],
)
def test_what_lies_beside_the_script_is_named_with_the_folder_to_set(log, beside, script, tmp_path):
    (note,) = missing_file_notes(program_of(script), log.format(here=str(tmp_path / "_")[:-1]))
    assert f"It ran in the folder {tmp_path}, but {beside} lies beside train.py. Set --cwd " in note
    assert str(tmp_path / "project") in note


@pytest.mark.parametrize(
    "log",
    [
        "miopen_type_traits.hpp:151:10: fatal error: 'type_traits' file not found",
        "ImportError: libamdhip64.so.7: cannot open shared object file: No such file or directory",
        "rocBLAS error: Cannot read /opt/rocm/lib/TensileLibrary.dat: No such file or directory",
        f"{MISSING}'data/x.pt'\nTraceback (most recent call last):\nValueError: another",
        "KeyError: 'data'",
    ],
)
def test_no_other_failure_is_put_down_to_the_folder(log, script):
    assert missing_file_notes(program_of(script), log) == ()


def test_each_user_is_told_what_they_can_set(script, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel.kernelapp", sys)
    said = f"It ran in the folder {tmp_path}. If the file is in another, set"
    assert missing_file_notes(program_of(script), f"{MISSING}'y.pt'") == (f"{said} `cwd`.",)
    assert missing_file_notes(program_of(NotebookCell("pass", {}, {})), f"{MISSING}'y.pt'") == (
        f"{said} --cwd.",
    )


def test_no_switch_is_tried_for_it_and_its_own_folder_mends_it(script, runner_of):
    wrong, right = (runner_of(Path(script).read_text(), script, cwd=cwd) for cwd in (None, "project"))
    (case,) = expand(wrong.session.program)
    log = TrialLog(PlainTrials(wrong, case, 120), Stop())
    found = find_workaround(log)
    assert (log.rate().runs, found.failed) == (1, ())
    assert "data/x.pt lies beside train.py" in found.baseline.notes[0]
    assert right.run_once(case, CaseOptions()).verdict == "pass"


def test_an_investigation_says_what_to_set(script, write):
    write("import sys\nsys.exit('data/x.pt does not exist')", script)
    found = rocmlab.investigate(script)
    assert found.outcome == "script" and "data/x.pt lies beside" in found.missing_file_hint
    assert found.to_dict()["answer"][3].startswith(found.missing_file_hint)
