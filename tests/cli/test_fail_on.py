import pytest
from typer.testing import CliRunner

import rocmlab
from rocmlab.api.gate import FindingError
from rocmlab.api.results import Capture, Replay
from rocmlab.cli.main import build
from rocmlab.model.notebook_parameters import parse_like
from tests.impacts import THREAD, run_of

APP = build()
STATUSES = [  # the run, and its exit status for any and for serious
    ("pass method unsupported", 0, 0),
    ("pass minor", 1, 0),
    ("minor serious", 1, 1),
    ("minor crash", 1, 1),
    ("pass own", 2, 2),
    ("minor own", 1, 2),
    ("serious own", 1, 1),
]


def status(*words):
    ran = CliRunner().invoke(APP, list(map(str, words)))
    if isinstance(ran.exception, rocmlab.LabError):
        assert "rocmlab's own code failed" in str(ran.exception)
        return 2
    assert ran.exception is None or isinstance(ran.exception, SystemExit), ran.exception
    return ran.exit_code


@pytest.mark.parametrize("command", ["run batchnorm", "hunt batchnorm", "capture x.py", "replay", "report"])
@pytest.mark.parametrize(("kinds", "on_any", "on_serious"), STATUSES)
@pytest.mark.quick
def test_every_command_exits_alike(command, kinds, on_any, on_serious, tmp_path, monkeypatch):
    run, words = run_of(*kinds.split()), command.split()
    run.save(tmp_path / "run.jsonl")
    monkeypatch.setattr("rocmlab.api.run.run", lambda *args, **options: run)
    monkeypatch.setattr("rocmlab.api.capture.capture", lambda *args, **options: Capture.of(run))
    monkeypatch.setattr("rocmlab.api.replay.replay", lambda *args, **options: Replay.of(run))
    more = {
        "hunt": ["--run", tmp_path / "run.jsonl"],
        "report": [tmp_path / "run.jsonl", "--out", tmp_path / "r.xml"],
    }
    words += more.get(words[0], [])
    assert (status(*words), status(*words, "--fail-on", "serious")) == (on_any, on_serious)


@pytest.mark.parametrize(("kinds", "on_any", "on_serious"), STATUSES)
@pytest.mark.quick
def test_the_gate_agrees(kinds, on_any, on_serious):
    def gated(fail):
        try:
            rocmlab.gate(run_of(*kinds.split()), fail=parse_like(False, "fail_on_finding", fail))
        except rocmlab.LabError as error:
            return 1 if isinstance(error, FindingError) else 2
        return 0

    assert list(map(gated, ("false", "true", "serious"))) == [0, on_any, on_serious]


@pytest.mark.parametrize(
    ("before", "after", "said", "on_any", "on_serious"),
    [
        ("minor", "serious", "1 broken", 1, 1),
        ("minor", "crash", "1 broken", 1, 1),
        ("pass", "unsupported", "1 broken", 1, 1),
        ("pass", "minor", "1 broken (minor)", 1, 0),
        ("minor", "minor", "no change in 1 case (1 still failing, minor)", 0, 0),
        ("serious", "minor", "1 failing differently (minor)", 0, 0),
        ("serious", "method", "1 judged on one side only", 0, 0),
        ("method", "pass", "1 judged on one side only", 0, 0),
        ("pass", "own", "1 judged on one side only", 2, 2),
    ],
)
def test_compare(before, after, said, on_any, on_serious, tmp_path):
    files = tmp_path / "a", tmp_path / "b"
    for kind, file in zip((before, after), files):
        run_of(kind).save(file)
    assert rocmlab.compare(*files).view().headline.endswith(f"a → b: {said}.")
    assert (status("compare", *files), status("compare", *files, "--fail-on", "serious")) == (
        on_any,
        on_serious,
    )


def test_the_terminal_leads_with_what_is_serious(monkeypatch):
    monkeypatch.setattr("rocmlab.api.run.run", lambda *args, **options: run_of("known", "serious", "method"))
    printed = CliRunner().invoke(APP, ["run", "batchnorm"]).output
    assert [line[:11].strip() for line in printed.splitlines()[2:5]] == ["minor", "wrong", "not judged"]
    assert printed.index("wrong output") < printed.index("Minor: The statistics") < printed.index(THREAD)


def test_a_misspelt_word_is_refused(cli):
    ran = cli("run", "batchnorm", "--fail-on", "serios")
    assert ran.returncode == 2 and "did you mean serious" in ran.stderr
    with pytest.raises(rocmlab.LabError, match="or serious"):
        rocmlab.gate(fail="serios")


def test_a_notebook_can_fail_on_serious_findings_alone(cli, tmp_path):
    run_of("pass", "minor").save(tmp_path / "minor.jsonl")
    run_of("pass", "pass").save(tmp_path / "good.jsonl")
    runs = ("-p", "baseline", "good.jsonl", "-p", "candidate", "minor.jsonl")
    ran = [cli("notebook", "compare", *runs, "-p", "fail_on_finding", word) for word in ("true", "serious")]
    assert [done.returncode for done in ran] == [1, 0]
