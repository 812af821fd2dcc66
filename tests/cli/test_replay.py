import json

import pytest

import rocmlab

LOG = """\
MIOpenDriver bnorm -n 2 -c 4 -H 5 -W 6 -m 1 --forw 1 -b 0 -r 1 -s 1
MIOpenDriver convint8 -n 1 -d <b>bold</b>
"""
LOG += "MIOpenDriver conv -n 4 -c 16 -H 20 -W 20 -k 16 -F 0\n" * 500


@pytest.mark.quick
def test_list_reads_standard_input(cli):
    done = cli("replay", "-", "--list", "--json", input=LOG)
    listed = json.loads(done.stdout)
    assert done.returncode == 0
    assert [(case["op"], case["shape"], case["env"]) for case in listed["cases"]] == [
        ("batchnorm", [2, 4, 5, 6], {}),
        ("conv", [4, 16, 20, 20], {}),
    ]
    assert listed["counts"] == [1, 500]
    assert "int8" in listed["skipped"][0]["reason"]


def test_a_replay_is_ranked_and_its_counts_survive_in_the_run_file(cli, tmp_path):
    (tmp_path / "my log.txt").write_text(LOG, encoding="utf-16")
    done = cli("replay", "my log.txt", "--device", "cpu", "--out", "run.jsonl")
    assert done.returncode == 0, done.stderr
    assert done.stdout.index("conv 4x16x20x20") < done.stdout.index("batchnorm 2x4x5x6")
    assert "Not replayed: MIOpenDriver convint8" in done.stdout
    run = rocmlab.load(tmp_path / "run.jsonl")
    top = run.frame.iloc[0]
    assert (top["count"], top["total_us"]) == (500, 500 * top["median_us"])
    assert top["commands"].count("MIOpenDriver conv -n 4") == 3
    page = "".join(part for part in run.view().parts if isinstance(part, str))
    assert "Ranked by total time" in page
    assert "<b>bold" not in page


def test_a_listing_keeps_log_text_as_text():
    page = rocmlab.replay(LOG, list_only=True).view().parts[0]
    assert "&lt;b&gt;bold" in page


@pytest.mark.quick
def test_the_example_has_cases_and_a_skipped_command():
    listing = rocmlab.replay(example=True, list_only=True)
    assert (len(listing.cases), sum(listing.counts), len(listing.skipped)) == (6, 20, 1)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (None, {}, "give a log"),
        ("nothing of interest\n", {}, "MIOPEN_ENABLE_LOGGING_CMD=1"),
        ("MIOpenDriver convint8 -n 1\n", {}, "int8"),
        ("missing.log", {}, "cannot read missing.log"),
        (LOG, {"list_only": True, "out": "run.jsonl"}, "runs nothing"),
    ],
    ids=range(5),
)
@pytest.mark.quick
def test_refusals(source, options, cause):
    with pytest.raises(rocmlab.LabError, match=cause):
        rocmlab.replay(source, **options)
