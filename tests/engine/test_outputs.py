"""A run file has one writer, outputs are refused before the work, and a failed write loses nothing."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

import rocmlab
from rocmlab import LabError
from rocmlab.engine import outputs, runfile
from rocmlab.engine.plan import expand
from rocmlab.engine.pool import CaseOptions
from rocmlab.engine.runners import Runner
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import sweep
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from tests.impacts import run_of

CASES = expand("batchnorm", {"seed": range(6)})
MACHINE = Machine(torch="2.13.0", executable="/envs/a/bin/python", env={"MIOPEN_FIND_MODE": "2"})


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def runner(machine=MACHINE, before=lambda case: None):
    return Runner(machine, lambda case, options: before(case) or Result(case, "pass", machine="cpu"))


def stopped_at(count, path):
    options = CaseOptions()
    halting = runner(before=lambda case: options.stop.request() if case["seed"] == count - 1 else None)
    return sweep(CASES, [halting], options, Output(path))


def test_a_second_writer_is_refused(tmp_path, cli):
    path, refusals = tmp_path / "run", []

    def meanwhile(case):
        if case["seed"] == 3:
            refusals.append(cli("run", "batchnorm", "--out", "run", "--overwrite"))
            with pytest.raises(LabError, match="another rocmlab is writing"):
                run_of("pass").save(path, overwrite=True)
            with pytest.raises(LabError, match="another rocmlab is writing"):
                Output(path, resume=True)

    sweep(CASES, [runner(before=meanwhile)], CaseOptions(), Output(path))
    assert refusals[0].returncode == 2 and "another rocmlab is writing run" in refusals[0].stderr
    assert [result.case for result in runfile.read(path).results] == CASES
    assert names(tmp_path) == ["run"]


@pytest.mark.quick
def test_of_two_that_start_together_only_one_writes(tmp_path):
    early, late = Output(tmp_path / "run"), Output(tmp_path / "run")
    sweep(CASES, [runner()], CaseOptions(), early)
    with pytest.raises(LabError, match="exists"):
        sweep(CASES[:1], [runner()], CaseOptions(), late)
    assert len(runfile.read(tmp_path / "run").results) == 6


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"env": {"MIOPEN_FIND_MODE": "3"}}, "MIOPEN_FIND_MODE was 2, and is now 3"),
        ({"env": {}}, "MIOPEN_FIND_MODE was 2, and is now unset"),
        ({"executable": "/envs/b/bin/python"}, "the Python was /envs/a/bin/python, and is now /envs/b"),
        ({"vendor_library": "MIOpen 3.5.1"}, "library was unknown, and is now MIOpen"),
    ],
)
def test_resume_does_not_mix_environments(change, said, tmp_path):
    stopped_at(2, tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(LabError, match=said):
        sweep(
            CASES, [runner(replace(MACHINE, **change))], CaseOptions(), Output(tmp_path / "run", resume=True)
        )
    assert (tmp_path / "run").read_bytes() == before


def test_the_real_resume_sees_a_variable_of_the_shell(tmp_path, cli):
    words = ["run", "batchnorm", "--shape", "2x3x4", "--no-timing", "--out", "run", "--resume"]
    assert cli(*words).returncode == 0
    again = cli(*words, env={**os.environ, "MIOPEN_FIND_MODE": "2"})
    assert again.returncode == 2 and "MIOPEN_FIND_MODE was unset, and is now 2" in again.stderr


@pytest.mark.parametrize(
    ("cases", "said"), [(expand("eig", {"seed": range(6)}), "a run of batchnorm"), (CASES[:2], "planned 6")]
)
def test_resume_is_for_the_same_command(cases, said, tmp_path):
    stopped_at(2, tmp_path / "run")
    with pytest.raises(LabError, match=said):
        sweep(cases, [runner()], CaseOptions(), Output(tmp_path / "run", resume=True))


def test_resume_runs_a_damaged_case_again_and_keeps_what_it_does_not_know(tmp_path):
    path = tmp_path / "run"
    assert stopped_at(4, path).missing == 2
    lines = [json.dumps({**json.loads(line), "later": 1}) for line in path.read_text().splitlines()]
    lines[2] = lines[2][:50]
    path.write_text("\r\n".join(lines), encoding="utf-16")
    sweep(CASES, [runner()], CaseOptions(), Output(path, resume=True))
    run = runfile.read(path)
    assert (run.state, {result.case for result in run.results}) == ("pass", set(CASES))
    assert path.read_text().count('"later": 1') == 4


@pytest.fixture(params=["full", "read-only", "below a file"])
def unwritable(request, tmp_path, monkeypatch):
    """A folder. Modes do not stop root, so the system's refusal is stood in for."""
    folder = tmp_path / "folder"
    if request.param == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1 << 40, free=4096))
    elif request.param == "read-only":
        opened = type(folder).open

        def refusing(path, *args, **options):
            if folder in path.parents:
                raise PermissionError(13, "Permission denied")
            return opened(path, *args, **options)

        monkeypatch.setattr(type(folder), "open", refusing)
    else:
        folder.touch()
    return folder


@pytest.mark.parametrize("function", [rocmlab.capture, rocmlab.investigate, rocmlab.run])
def test_an_output_is_refused_before_the_script_runs(function, unwritable, tmp_path):
    (tmp_path / "train.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(LabError, match="cannot write") as refusal:
        function(tmp_path / "train.py", out=unwritable / "out")
    assert not (tmp_path / "ran").exists() and "--resume" not in str(refusal.value)


def test_an_issue_is_refused_before_anything_is_run_again(unwritable, monkeypatch):
    monkeypatch.setattr(
        "rocmlab.share.issue_of_run.issue_markdown", lambda *args, **options: pytest.fail("it ran")
    )
    with pytest.raises(LabError, match="cannot write"):
        rocmlab.report(run_of("serious"), unwritable / "issue.md")


def test_only_a_command_that_has_resume_advises_it(tmp_path):
    assert "--resume" in Output(tmp_path / "run").advice
    assert "--resume" not in Output(tmp_path / "run", resumable=False).advice


@pytest.mark.parametrize("name", ["r.html", "r.xml"])
def test_a_report_that_fails_to_write_leaves_the_earlier_one(name, tmp_path, cli):
    resource = pytest.importorskip("resource", reason="a limit on file size stands in for a full disk")
    run_of(*["serious"] * 9).save(tmp_path / "run")
    (tmp_path / name).write_text("the earlier report")
    limit = (resource.RLIMIT_FSIZE, (1000, 1000))
    ran = cli("report", "run", "--out", name, "--overwrite", preexec_fn=lambda: resource.setrlimit(*limit))
    assert ran.returncode == 2 and f"cannot write {name}" in ran.stderr
    assert (tmp_path / name).read_text() == "the earlier report"
    assert names(tmp_path) == [name, "run"]


@pytest.mark.quick
@pytest.mark.skipif(sys.platform == "win32", reason="links, modes and named pipes are POSIX's")
def test_replacing_keeps_a_link_a_mode_and_a_pipe(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    outputs.write_whole(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o600)
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=run_of("pass").save, args=[pipe])
    writer.start()
    assert runfile.read(pipe).state == "pass" and pipe.is_fifo()
    writer.join()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    run_of("pass").save("~/saved")
    sweep(CASES, [runner()], CaseOptions(), Output("~/swept"))
    assert rocmlab.report("~/swept", "~/r.xml") == tmp_path / "home" / "r.xml"
    assert names(tmp_path / "home") == ["r.xml", "saved", "swept"] and names(tmp_path) == ["home"]


@pytest.mark.parametrize(("limit", "value"), [("MOST_BYTES", 1 << 20), ("MOST_LINES", 1000)])
def test_a_file_past_a_limit_is_refused_before_any_line_is_parsed(limit, value, tmp_path, monkeypatch):
    header, line = runfile.content(run_of("pass")).splitlines(keepends=True)
    (tmp_path / "run.gz").write_bytes(gzip.compress(header + line * 5000))
    monkeypatch.setattr(runfile, limit, value)
    monkeypatch.setattr(runfile, "decode_result", lambda data: pytest.fail("it was parsed"))
    with pytest.raises(LabError, match="over the limit"):
        runfile.read(tmp_path / "run.gz")


@pytest.mark.parametrize(("kind", "status"), [("pass", 0), ("own", 2)])
def test_a_reader_that_goes_away_changes_no_exit_status(kind, status, tmp_path):
    run_of(kind).save(tmp_path / "run")
    reading, writing = os.pipe()
    os.close(reading)
    words = [sys.executable, "-m", "rocmlab", "report", "run", "--out", "r.xml"]
    with os.fdopen(writing, "wb") as pipe:
        assert subprocess.run(words, cwd=tmp_path, stdout=pipe, stderr=pipe).returncode == status
