"""From the command to a launcher, with real torch and planted faults."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from xml.etree import ElementTree

import pytest

import rocmlab
from tests.programs import COUNT, runs_made

# It runs a dozen times, so it spends no time on collecting garbage.
CRASHES_IN_THE_VENDORS_LIBRARY = """
    import gc; gc.disable()
    import os, sys, torch
    y = torch.nn.Conv2d(3, 4, 3)(torch.ones(2, 3, 8, 8))
    if torch.backends.mkldnn.enabled:
        os.abort()
    print("trained", sys.argv[1:])
    gc.freeze()
"""


@pytest.fixture
def environment(tmp_path):
    """Makes a Python that has this one's torch, and no rocmlab: its .pth files are not read."""

    def make(name):
        venv.create(tmp_path / name, symlinks=os.name != "nt")
        site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / name}))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.lstrip("_").startswith(("rocmlab", "editable")) and entry.suffix != ".pth":
                (site / entry.name).symlink_to(entry)
        return tmp_path / name / "bin" / "python"

    return make


@pytest.mark.timeout(900)
def test_the_smallest_set_mends_it_and_its_launcher_needs_no_rocmlab(cli, write, environment, monkeypatch):
    """Larger sets, and failures that come and go, are in test_search.py, where a run costs nothing."""
    write(CRASHES_IN_THE_VENDORS_LIBRARY, "train.py")
    options = ["--launcher", "fixed.py", "--json", "--out", "trials.jsonl", "--seconds", "850"]
    ran = cli("workaround", "train.py", *options, "--", "--steps", "3")
    assert ran.returncode == 1, ran.stderr
    (best,) = json.loads(ran.stdout)["workarounds"]
    assert (best["switches"], best["env"]) == ({"vendor": "off"}, {})
    assert ran.stderr.count("several times") == 1
    assert ran.stderr.splitlines()[-1].endswith("Running it as it is again")
    assert rocmlab.load("trials.jsonl").results[0].verdict == "crash"

    python = environment("bare")
    monkeypatch.delenv("PYTHONPATH", raising=False)  # it could lead to rocmlab
    assert subprocess.run([python, "-c", "import rocmlab"], capture_output=True).returncode
    assert subprocess.check_output([python, "fixed.py", "a b"], text=True) == "trained ['a b']\n"


def test_a_sweep_writes_the_documented_file_resumes_and_is_reported(cli, write, tmp_path):
    source = "import os, sys\nprint('<b>', file=sys.stderr)\n"
    source += "if os.environ['A'] + os.getenv('TORCHDYNAMO_DISABLE', '') == '0':"
    write(f"{COUNT}{source} os.abort()", "train.py")
    command = [
        "run",
        "train.py",
        "--env",
        "A=0,1",
        "--switch",
        "compile=on,off",
        "--repeat",
        "2",
        "--out",
        "r.jsonl",
    ]
    ran = cli(*command, "--", "--x", "1")
    assert (ran.returncode, ran.stderr.count("several times")) == (1, 1)
    assert "2 of 2 failed" in ran.stdout
    assert "it fails when compile is default and A is 0" in ran.stdout
    header, *lines = Path("r.jsonl").read_text().splitlines(keepends=True)
    axes = {"op": "script", "script": "train.py", "args": "--x 1", "repeat": 2}
    assert json.loads(lines[1])["case"] == {**axes, "env": {"A": "0"}, "switches": {"compile": "off"}}
    assert [json.loads(line)["verdict"] for line in lines] == ["crash", "pass", "pass", "pass"]

    Path("r.jsonl").write_text(header + "".join(lines[:3]))
    assert "repeat that command" in cli(*command, "--resume").stderr
    assert cli(*command, "--resume", "--", "--x", "1").returncode == 1
    run = rocmlab.load("r.jsonl")
    assert (len(run.results), runs_made()) == (4, 10)
    assert list(run.frame["failures"]) == [2, 0, 0, 0]

    for name in ("r.html", "r.xml", "r.md"):
        assert rocmlab.report(run, name).read_text(encoding="utf-8").count("SIGABRT")
    assert "<b>\n" not in Path("r.html").read_text(encoding="utf-8")
    cases = ElementTree.parse("r.xml").findall(".//testcase")
    assert [case.find("error") is not None for case in cases] == [True, False, False, False]
    assert runs_made() == 10  # no report starts the program

    write("pass", "train.py")
    assert "train.py has changed" in cli(*command, "--resume", "--", "--x", "1").stderr


def test_a_run_file_never_chooses_what_starts(write):
    write("open('started', 'w')", "theirs.py")
    case = {"op": "script", "script": "theirs.py", "args": "--delete", "check": "touch started"}

    def stranger(**more):
        result = {
            "case": {**case, "env": {}, "switches": {}, **more},
            "verdict": "crash",
            "details": {"idle": 3},
        }
        return write(
            f'{{"format": 1, "machine": {{"executable": "theirs.py"}}}}\n{json.dumps(result)}', "r.jsonl"
        )

    for function in (rocmlab.workaround, rocmlab.shrink, rocmlab.script):
        with pytest.raises(rocmlab.LabError, match=r"theirs\.py"):
            function(stranger())
    with pytest.raises(rocmlab.LabError, match="never chooses"):
        rocmlab.compare(stranger(), python=sys.executable)
    for name in ("r.md", "r.html", "r.xml"):
        rocmlab.report(stranger(switches={"vendor": ["x"], "<i>": None}), name)
    mine = write("import sys; assert not sys.argv[1:]")
    for more, says in (
        ({"env": {"LD_PRELOAD": "x"}}, "--allow-env"),
        ({"switches": {"gpu": "0'"}}, "unknown value"),
    ):
        with pytest.raises(rocmlab.LabError, match=says):
            rocmlab.workaround(stranger(**more), script=mine)
    found = rocmlab.workaround(stranger(), script=mine)
    assert not found.reproduced
    assert any("pass --check" in note for note in found.notes)
    assert not Path("started").exists()


def test_a_run_in_memory_knows_its_program(write):
    source = "import os, sys; print('loss', 1 if os.getenv('HSA_ENABLE_SDMA') == '0' else sys.argv[1])"
    found = rocmlab.workaround(rocmlab.run(Path(write(source)), args="nan", fail_pattern="loss.*nan"))
    assert [tried.label for tried in found.workarounds] == ["sdma=off"]
    assert found.to_dict()["workarounds"][0]["lines"] == {
        "bat": 'set "HSA_ENABLE_SDMA=0"',
        "sh": "export HSA_ENABLE_SDMA=0",
    }
    assert subprocess.check_output([sys.executable, found.launcher().path], text=True) == "loss 1\n"


def test_an_operators_workaround_becomes_a_launcher_too(write, plant, cli):
    plant(
        """
        real = torch.nn.functional.batch_norm
        def batch_norm(x, *args, **kwargs):
            assert x.is_contiguous(), "no NHWC"
            return real(x, *args, **kwargs)
        torch.nn.functional.batch_norm = batch_norm
        """
    )
    write("import torch\ntorch.nn.BatchNorm2d(3)(torch.ones(2, 4, 4, 3).permute(0, 3, 1, 2))", "train.py")
    rocmlab.run("batchnorm", shape="2x3x4x4", layout="channels_last", timing=False, out="r.jsonl")
    assert "Wrote" in cli("workaround", "r.jsonl", "--launcher", "fixed.py", "--script", "train.py").stdout
    statuses = [
        subprocess.run([sys.executable, name], capture_output=True).returncode
        for name in ("train.py", "fixed.py")
    ]
    assert statuses == [1, 0]


def test_builds_are_labelled_and_the_first_that_breaks_is_named(cli, write, environment):
    pythons = [environment(name) for name in ("may", "june", "july")]
    write("import sys; assert 'may' in sys.prefix", "pkg/train.py")
    flags = [word for python in pythons for word in ("--python", python)]
    ran = cli("run", "-m", "pkg.train", *flags, "--out", "r.jsonl")
    assert "The first build that breaks is june (torch 2.13.0+cpu); it works under may (torch" in ran.stdout
    results = rocmlab.load("r.jsonl").results
    assert [(r.machine.split()[0], r.verdict) for r in results] == [
        ("may", "pass"),
        ("june", "error"),
        ("july", "error"),
    ]
    ran = cli("compare", "pkg/train.py", *flags[:4], "--json", "--out", "page.html", "--", "--python")
    compared = json.loads(ran.stdout)
    assert (ran.returncode, compared["first_broken"]) == (1, "june (torch 2.13.0+cpu)")
    assert compared["cases"][0]["case"]["args"] == "--python"


def test_a_build_whose_torch_cannot_be_imported_is_a_result(write, plant):
    plant("raise ImportError('libamdhip64.so.7: cannot open shared object file: No such file or directory')")
    run = rocmlab.run(write("import torch"))
    assert (run.results[0].verdict, run.results[0].details["diagnosis"]) == (
        "error",
        ["rocm-shared-library-missing"],
    )
    assert "libamdhip64" in run.notes[0]


def test_an_installed_command_runs_under_its_own_python(cli, write, environment, monkeypatch):
    python = environment("own")
    Path(write(f"#!{python}\nimport sys; print(sys.prefix, sys.argv[1:])", "own/bin/paint")).chmod(0o755)
    assert cli("run", "paint", "--python", "own", "--out", "r.jsonl", "--", "-x").returncode == 0
    assert rocmlab.load("r.jsonl").results[0].details["stdout"] == f"{python.parents[1]} ['-x']\n"
    monkeypatch.setenv("PATH", str(python.parent), prepend=os.pathsep)
    assert rocmlab.run("paint").machine.executable == str(python)
    with pytest.raises(rocmlab.LabError, match="has no command paint; it is installed for"):
        rocmlab.run("paint", python=sys.executable)
