"""An answer replaces only what rocmlab wrote, and what it shares holds nothing private."""

import getpass
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rocmlab
from rocmlab.engine.answer_folder import MANIFEST, answer_folder
from tests.ops.planting import around_kernel

NAMES = ("fixed.py", "issue.md", "report.html")


def write(folder, contents, finished=True):
    with answer_folder(folder, "", NAMES, overwrite=True) as claimed:
        places = claimed.places(contents, finished)
        claimed.write({places[name]: text for name, text in contents.items()}, finished)
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@pytest.mark.quick
def test_the_users_own_files_stay_and_ours_get_a_number(tmp_path):
    for name in NAMES[:2]:
        (tmp_path / name).write_text("mine")
    mine = {"fixed.py": "mine", "issue.md": "mine"}
    assert write(tmp_path, {"fixed.py": "one"}) == {**mine, "fixed-2.py": "one"}
    assert write(tmp_path, {"report.html": "two"}) == {**mine, "report.html": "two"}


@pytest.mark.quick
def test_a_file_of_ours_that_the_user_has_edited_is_theirs(tmp_path):
    write(tmp_path, {"fixed.py": "one"})
    (tmp_path / "fixed.py").write_text("one, and my line")
    assert write(tmp_path, {"report.html": "two"}) == {"fixed.py": "one, and my line", "report.html": "two"}


@pytest.mark.quick
def test_only_a_finished_answer_replaces_one(tmp_path):
    proven = write(tmp_path, {"fixed.py": "proven", "report.html": "one"})
    assert write(tmp_path, {"report.html": "cut"}, False) == {**proven, "unfinished/report.html": "cut"}
    assert write(tmp_path, {"report.html": "two"}) == {"report.html": "two"}


@pytest.mark.parametrize("manifest", ["", "[1]", '{"files": {"../mine": "x", "notes": "x"}, "finished": 1}'])
def test_a_damaged_manifest_costs_no_file(tmp_path, manifest):
    (tmp_path / MANIFEST).write_text(manifest)
    (tmp_path / "fixed.py").write_text("mine")
    assert write(tmp_path, {"report.html": "one"}) == {"fixed.py": "mine", "report.html": "one"}


def test_an_earlier_releases_answer_is_replaced_as_far_as_its_page_lists_it(tmp_path):
    page = "<title>Investigation of train.py · rocmlab</title><b>fixed.py</b><b>report.html</b>"
    for name, text in zip(NAMES, ("old", "mine", page)):
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert write(tmp_path, {"report.html": "new"}) == {"issue.md": "mine", "report.html": "new"}


def test_a_program_may_write_the_names_of_an_answer_into_its_folder(investigate, tmp_path):
    source = """
        import os
        os.makedirs("out", exist_ok=True)
        for name in ("report.html", "tensors.safetensors"):
            open(f"out/{name}", "w").write("mine")
    """
    found = investigate(source)
    assert sorted(path.name for path in (found.files["last-run"] / "out").iterdir()) == [
        "report.html",
        "tensors.safetensors",
    ]


def test_a_report_replaces_only_a_report(tmp_path):
    run = rocmlab.load("recorded:h100-batchnorm")
    for name in ("README.md", "index.html", "pom.xml"):
        (path := tmp_path / name).write_text("mine")
        how = {"rerun": False} if path.suffix == ".md" else {}
        with pytest.raises(rocmlab.LabError, match="overwrite"):
            rocmlab.report(run, path, **how)
        assert path.read_text() == "mine"
        rocmlab.report(run, path, **how, overwrite=True)
        assert rocmlab.report(run, path, **how).read_text(encoding="utf-8") != "mine"


PRIVATE = ("tok-93kfj2", "hunter2x", "a portrait of my neighbour", "patients-2026", "env-77ab31", "qzvikram")


def test_nothing_private_is_shared(investigate, short_proof, with_evidence, plant, monkeypatch, tmp_path):
    monkeypatch.setenv("LOGNAME", "qzvikram")
    assert getpass.getuser() == "qzvikram"
    plant(around_kernel("gelu.default", "os.abort()", "bool((x == 4242).any())"))
    source = """import os, sys, torch
print(sys.argv, os.environ["MY_SECRET"], "Prompt:", sys.argv[-3], file=sys.stderr)
torch.nn.functional.gelu(torch.tensor([4242.0, 1.0]))"""
    (tmp_path / "qzvikram_train.py").write_text(source)
    args = ["--token", PRIVATE[0], f"--password={PRIVATE[1]}", PRIVATE[2], "--data", PRIVATE[3]]
    found = investigate("", "qzvikram_train.py", args=args, env={"MY_SECRET": PRIVATE[4]})
    assert found.workaround.proven
    shared = [found.files[name] for name in ("report.html", "issue.md", "repro.py") if name in found.files]
    shared += [rocmlab.report(found, "page.html")]
    shared += [rocmlab.report("out/run.jsonl", f"again{end}") for end in (".html", ".xml")]
    shared += [rocmlab.report("out/run.jsonl", "again.md", rerun=False)]
    leaks = [
        (path.name, word) for path in shared for word in PRIVATE if word in path.read_text(encoding="utf-8")
    ]
    assert leaks == []
    kept = "".join(found.files[name].read_text(encoding="utf-8") for name in ("run.jsonl", "fixed.py"))
    assert [word for word in (*PRIVATE[:2], PRIVATE[4]) if word in kept] == []


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
def test_the_printed_command_runs_as_it_is_and_a_moved_script_finds_its_tensors(
    investigate, with_evidence, plant, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", os.defpath)  # the Python under test is not on it
    plant(around_kernel("gelu.default", "y.mul_(2)", "bool((x == 4242).any())"))  # only the real input fails
    (folder := tmp_path / "R&D a(1) $out's").mkdir()
    source = "import sys, torch\ny = torch.nn.functional.gelu(torch.tensor([4242.0, 1.0]))\n"
    (folder / "train.py").write_text(source + "print(sys.argv[1], y[0].item())")
    found = investigate("", folder / "train.py", cwd=folder, out=folder / "out", args=["a $b"])
    line = found.to_dict()["answer"][3].partition("`")[2].partition("`")[0]
    assert subprocess.check_output(line, shell=True, cwd=Path.home(), text=True) == "a $b 4242.0\n"

    (folder / "out").rename(tmp_path / "downloads")
    ran = subprocess.run([sys.executable, "downloads/repro.py"], capture_output=True, text=True)
    assert ran.returncode == 1 and "WRONG" in ran.stdout + ran.stderr, ran
