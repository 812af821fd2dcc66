import json

import pytest

from tests.cli.in_process import run_main


@pytest.mark.quick
def test_a_sweep_writes_the_documented_run_file(cli, tmp_path):
    axes = ["--shape", "4x8x5x5", "--shape", "2x3", "--layout", "contiguous,channels_last"]
    ran = cli("run", "batchnorm", *axes, "--env", "MIOPEN_FIND_MODE=2,unset", "--out", "a run.jsonl")
    assert ran.returncode == 0
    assert "All 8 cases pass" in ran.stdout
    header, *lines = map(json.loads, (tmp_path / "a run.jsonl").read_text().splitlines())
    assert (header["format"], len(lines)) == (1, 8)
    wanted = {
        "op": "batchnorm",
        "shape": [4, 8, 5, 5],
        "dtype": "float32",
        "layout": "contiguous",
        "mode": "train",
    }
    assert (
        lines[0]["case"].items() >= {**wanted, "values": "normal", "env": {"MIOPEN_FIND_MODE": "2"}}.items()
    )
    assert lines[0]["latency"]["median_us"] > 0
    for name, start in {"r.html": "<!doctype html>", "r.xml": "<?xml", "r.md": ""}.items():
        assert cli("report", "a run.jsonl", "--out", name).returncode == 0
        assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("run batchnorm --dtype int3", "unknown dtype 'int3'"),
        ("run batchnorm --shape 9999x9999x9999x9999", "GB of memory"),
        ("run batchnorm --env PYTORCH_MIOPEN_SUGGEST_NHWC=true", "0 or 1"),
        ("run batchnorm --timeout 0", "timeout"),
        ("run batchnorm --resume", "--out"),
        ("run eig --kernel 3", "--kernel"),
        ("run softmax", "choose from aten, attention, batchnorm"),
        ("run batchnrom --shape 2x3", "did you mean batchnorm"),
        ("run missing.py", "there is no script missing.py"),
        ("run -m no_such_module", "has no module no_such_module"),
        ("run -m json --switch vendr=off", "did you mean vendor"),
        ("run -m json --switch vendor=maybe", "choose from default, off, on"),
        ("run -m json --switch vendor", "NAME=VALUE"),
        ("run -m json --switch find_mode=fast --env MIOPEN_FIND_MODE=1", "the one or the other"),
        ("run -m json --fail-pattern (", "not a regular expression"),
        ("run -m json --fail-pattern nan|", "matches every line"),
        ("run -m json --repeat 0", "repeat"),
        ("run -m json --cwd nowhere", "no folder nowhere"),
        ("run -m json --epochs 3", "--epochs"),
        ("run sh", "not a Python program"),
        ("compare missing.py --python python", "--python twice"),
        ("workaround missing.py", "there is no script missing.py"),
        ("workaround -m json --launcher fixed.txt", "a name like fixed.py"),
        ("report missing --out r.html", "missing"),
        ("notebook eig -p dtpye float32", "did you mean dtype"),
        ("notebook eig -p timing maybe", "on or off"),
        ("notebook eig -p dtype", "-p KEY VALUE"),
        ("notebook nothing", "choose from attention, batchnorm"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, says, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ran = run_main(monkeypatch, capsys, *command.split())
    assert (ran.returncode, len(ran.stderr.splitlines())) == (2, 1)
    assert says in ran.stderr


def test_a_capture_that_misses_a_file_names_its_folder_and_can_be_given_another(cli, tmp_path):
    (home := tmp_path / "app").mkdir()
    (home / "weights.txt").touch()
    (home / "train.py").write_text("open('weights.txt')")
    lost = cli("capture", home / "train.py")
    assert lost.returncode == 2
    assert f"It ran in the folder {tmp_path}" in lost.stderr and "--cwd" in lost.stderr
    assert "train.py ran to its end" in cli("capture", home / "train.py", "--cwd", home).stdout
