"""`rocmlab bisect`: its search by itself, and then with the real pip and an index on loopback."""

import json
import random
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import pytest
from packaging.version import Version

import rocmlab
from rocmlab.engine.side_environments import list_environments
from rocmlab.investigation.bisection.search import VersionRuns, boundary, next_version
from rocmlab.investigation.bisection.subjects import BisectedProgram
from rocmlab.investigation.bisection.versions import find_version, versions_from
from rocmlab.investigation.program.permission import Permission
from rocmlab.investigation.serving import server
from rocmlab.model.errors import LabError
from tests.cli.in_process import run_main
from tests.indexes import every_byte
from tests.programs import COUNT
from tests.servers import ASKS, THREADED
from tests.waiting import until

quick = pytest.mark.quick


def simulate(count, first_bad, broken=(), fails=lambda: True, runs=None):
    """Return the boundary that the search finds, and its installs. `runs` collects its number of runs."""
    versions = [VersionRuns(str(place)) for place in range(count)]
    while (place := next_version(versions)) is not None:
        if place in broken:
            versions[place].skipped = "it does not install"
        elif place >= first_bad and fails():
            versions[place].failures += 1
        else:
            versions[place].passes += 1
    if runs is not None:
        runs.append(sum(each.passes + each.failures for each in versions))
    return boundary(versions), sum(each.word != "untested" for each in versions)


@quick
def test_any_of_120_versions_is_found_in_10_installs_wherever_one_is_broken():
    for first_bad in range(1, 120):
        for broken in {1, 30, 59, 60, 89, 118, first_bad - 2, first_bad - 1, first_bad, first_bad + 1} - {
            0,
            119,
        }:
            found, installs = simulate(120, first_bad, {broken})
            assert found == (first_bad - 1 - (broken == first_bad - 1), first_bad + (broken == first_bad))
            assert installs <= 10


@quick
def test_a_row_of_broken_versions_is_stepped_over_in_few_installs():
    found, installs = simulate(120, 100, range(45, 75))
    assert found == (99, 100) and installs <= 15


@quick
@pytest.mark.parametrize("rate", [0.25, 0.5, 0.8])
def test_a_fault_that_comes_and_goes_seldom_gives_a_wrong_version(rate):
    chance = random.Random(0)
    places = [chance.randrange(1, 120) for _ in range(300)]
    wrong = [
        place for place in places if simulate(120, place, fails=lambda: chance.random() < rate)[0][1] != place
    ]
    assert len(wrong) <= 6


def listed(text):
    return [Version(word) for word in text.split()]


@quick
def test_nightlies_go_by_their_day_in_one_line_of_releases():
    days = ("7.14.0a20260601", "7.14.0a20260602", "10.0.0a20260603", "10.0.0a20260604")
    available = [Version(f"{line}+rocm{day}") for line in ("2.11.0", "2.12.0", "2.13.0a0") for day in days]
    ends = [
        find_version(day, available, Version("2.12.0+rocm7.2"), "torch") for day in ("2026-06-04", "20260601")
    ]
    assert versions_from(*ends, available) == [Version(f"2.12.0+rocm{day}") for day in reversed(days)]
    assert find_version("latest", available, None, "torch") == available[-1]


@quick
def test_releases_leave_out_other_kinds_and_know_that_rocm_10_is_newer():
    available = listed("1+cpu 2rc1+cpu 2+cpu 2+cu124 3+cpu")
    assert versions_from(available[0], available[-1], available) == listed("1+cpu 2+cpu 3+cpu")
    available = listed("2.12+rocm10.0 2.12+rocm7.2 2.12+rocm7.14")
    assert versions_from(available[1], available[0], available) == [*available[1:], available[0]]
    assert find_version("2.12", available, None, "torch") == available[0]
    with pytest.raises(LabError, match=r"has no torch 9 for this Python; it has 2.12\+rocm7.2, "):
        find_version("9", available, None, "torch")


@pytest.mark.timeout(600)
def test_120_nightlies_of_an_index_like_amds(radeon, local_index, users_python, monkeypatch, capsys):
    days = [f"{date(2026, 8, 1) + timedelta(number):%Y%m%d}" for number in range(120)]
    nightlies = [f"2.13.0+rocm10.1.0a{day}" for day in days]
    for number, (day, version) in enumerate(zip(days, nightlies)):
        local_index.add("rocm", f"10.1.0a{day}", "Provides-Extra: libraries")
        source = {"torch/__init__.py": f"broken = {number >= 77}"}
        needs = f"Requires-Dist: rocm[libraries]==10.1.0a{day}" + ("9" if number == 60 else "")
        local_index.add_with_kernels("torch", version, "gfx1100", needs, files=source)
        local_index.add("torch", version.replace("2.13", "2.12"))
    users_python.add("torch", "2.13.0+cpu", files={"torch/__init__.py": ""})
    Path("app.py").write_text(
        "import torch\nopen(torch.__path__[0] + '/gfx1100.kpack')\nassert not torch.broken"
    )
    before = every_byte(users_python.folder)

    words = [
        "bisect",
        "app.py",
        "--python",
        users_python.python,
        "--good",
        "2026-08-01",
        "--bad",
        nightlies[-1],
    ]
    refused = run_main(monkeypatch, capsys, *words)
    assert refused.returncode == 2 and "--yes agrees" in refused.stderr and local_index.downloads == []
    ran = run_main(monkeypatch, capsys, *words, "--yes", "--json", "--out", "out")
    found = json.loads(ran.stdout)
    assert (ran.returncode, found["last_good"], found["first_bad"]) == (1, nightlies[76], nightlies[77])
    assert [runs["version"] for runs in found["tried"] if runs["skipped"]] == [nightlies[60]]
    assert len(found["tried"]) <= 10 and sum(name.startswith("torch-") for name in local_index.downloads) <= 9
    assert sorted(side.versions["torch"] for side in list_environments()) == nightlies[76:78]
    assert every_byte(users_python.folder) == before

    sentence = f"torch {nightlies[77]} is the first version with which app.py fails"
    assert sentence in Path("out/issue.md").read_text(encoding="utf-8").splitlines()[0]
    assert sentence in str(
        rocmlab.report("out/run.jsonl", "again.md") and Path("again.md").read_text(encoding="utf-8")
    )


@pytest.fixture
def bisect(local_index, users_python):
    """Publishes a version of `lib` for each source, from 1 on, and bisects a program that imports it."""

    def run(sources=(), program="import lib", **options):
        for number, source in enumerate(sources, 1):
            local_index.add("lib", str(number), files={"lib.py": source})
        if not Path("app.py").exists():
            Path("app.py").write_text(program)
        return rocmlab.bisect(
            "app.py", **{"package": "lib", "python": users_python.python, "yes": True, **options}
        )

    return run


FAILS, FAILS_OTHERWISE = "raise ValueError('version ' + __file__)", "import absent"


def test_the_first_mended_version_and_one_that_fails_otherwise(bisect, users_python, local_index):
    users_python.add("lib", "1", files={"lib.py": FAILS})
    found = bisect([FAILS, FAILS, FAILS_OTHERWISE, ""], good="latest")
    assert (found.last_bad, found.first_good, found.first_bad, found.undecided) == ("2", "4", None, ["3"])
    assert "lib 4 is the first known version with which app.py works" in repr(found)
    assert "lib-1-py3-none-any.whl" not in local_index.downloads and "lib==4" in found.permanent.install[-1]
    (plot,) = [part for part in found.view().parts if isinstance(part, dict)]
    assert (plot["layout"]["shapes"][0]["x0"], plot["layout"]["annotations"][0]["text"]) == (
        3,
        "<b>first mended: 4</b>",
    )


def test_a_server_is_bisected_with_its_request_command(bisect, monkeypatch):
    monkeypatch.setattr(server, "REST_UNKNOWN_S", 0.1)
    program = THREADED.replace("{model}", "from lib import draw")
    found = bisect(["draw = dict", "draw = int"], program, good="1", bad="2", request=ASKS)
    assert (found.last_good, found.first_bad) == ("1", "2")


def test_a_fault_in_every_third_run(bisect):
    found = bisect(
        ["broken = False"] * 2 + ["broken = True"] * 2,
        f"{COUNT}import lib\nassert not (lib.broken and n % 3 == 0)",
        good="1",
        bad="4",
    )
    assert found.first_bad == "3" and found.rate.intermittent and found.good.passes >= 10


def test_a_slowdown(bisect, monkeypatch):
    """The times are scripted, so that a busy machine cannot change the answer."""
    times = {"1": [1.0], "2": [9.0, 1.1], "3": [3.0], "4": [3.1]}  # the second has one disturbed run
    run = BisectedProgram.run

    def scripted(*arguments):
        result, machine = run(*arguments)
        left = times[result.details["stdout"].strip()]
        seconds = left.pop(0) if len(left) > 1 else left[0]
        return replace(result, details={**result.details, "seconds": seconds}), machine

    monkeypatch.setattr(BisectedProgram, "run", scripted)
    found = bisect([f"print({number})" for number in times], good="1", bad="4", slow=True)
    assert (found.last_good, found.first_bad) == ("2", "3") and "2.7 times as long" in repr(found)
    with pytest.raises(LabError, match="not clearly slower"):
        bisect(good="3", bad="4", slow=True)


def test_it_resumes_after_the_network_fails(bisect, local_index):
    def fail_from_the_third(name):
        if len(local_index.downloads) == 2:
            local_index.error = 503
        return True

    local_index.while_sending = fail_from_the_third
    cut = bisect(["", "", "", FAILS, FAILS], good="1", bad="5")
    assert (cut.first_bad, cut.overall_status.exit_status(), cut.files) == (None, 2, {})
    assert "The same command resumes it" in repr(cut)
    local_index.error = 0
    found = bisect(good="1", bad="5")
    assert found.first_bad == "4" and "resumed" in repr(found)
    assert len(local_index.downloads) == len(set(local_index.downloads)) == 4


def test_ends_that_are_not_as_the_user_says_are_refused(bisect):
    with pytest.raises(LabError, match="it also fails with lib 2, the good one"):
        bisect(["", FAILS, FAILS], good="2", bad="3")
    with pytest.raises(LabError, match="passed all 12 runs with lib 1, the bad one; say what is wrong"):
        bisect(good="2", bad="1")
    with pytest.raises(LabError, match="has no lib 7 for this Python; it has 1, 2, 3"):
        bisect(good="1", bad="7")
    with pytest.raises(LabError, match="has no lib, so give both"):
        bisect(good="1")
    assert not list(Path().glob("*-bisection"))


# A package that bends gelu as Python starts, so that the real torch has a fault in some of its versions.
BENDS_GELU = """
import torch
library = torch.library.Library("aten", "IMPL")
def gelu(x, approximate="none"):
    return x * torch.special.ndtr(x) * (1 if x.dtype == torch.float64 else 1.5)
library.impl("gelu", gelu, "CPU")
"""


def test_a_silently_wrong_kernel_in_a_program_and_then_as_a_saved_case(bisect, local_index, users_python):
    users_python.borrow_packages()
    for number, source in enumerate(("", BENDS_GELU), 1):
        local_index.add("lib", str(number), files={"lib.py": source, "lib.pth": "import lib"})
    found = bisect(
        program="import torch\nprint(torch.nn.functional.gelu(torch.randn(64)).sum())", good="1", bad="2"
    )
    assert found.first_bad == "2" and "Each run was watched" in repr(found)

    users_python.add("lib", "2", files={"lib.py": BENDS_GELU, "lib.pth": "import lib"})
    case = {"function": "aten.gelu.default", "arguments": "x", "shape": "64"}
    assert rocmlab.run("aten", out="run.jsonl", timing=False, python=users_python.python, **case).findings
    (users_python.site / "lib.pth").unlink()  # it would import the user's version ahead of any other
    (users_python.site / "lib-2.dist-info/METADATA").write_text("Name: lib\nVersion: 3")
    found = rocmlab.bisect("run.jsonl", package="lib", good="1", bad="2", python=users_python.python)
    assert found.first_bad == "2" and found.evidence.script.reproduced and "import torch" in found.issue


HANGS_THE_GPU = """
import os, sys, torch
library = torch.library.Library("aten", "IMPL")
def gelu(x, approximate="none"):
    open(os.environ["HANGS"], "a").write("x")
    print("HW Exception by GPU node-1 (Agent handle: 0x55d) reason :GPU Hang", file=sys.stderr, flush=True)
    os.abort()
library.impl("gelu", gelu, "CPU")
"""


def test_a_saved_case_that_hangs_the_gpu_is_repeated_only_with_permission(
    local_index, users_python, monkeypatch, tmp_path
):
    monkeypatch.setenv("HANGS", str(hangs := tmp_path / "hangs"))
    users_python.borrow_packages()
    users_python.add("lib", "2", files={"bends.py": HANGS_THE_GPU, "lib.pth": "import bends"})
    case = {"function": "aten.gelu.default", "arguments": "x", "shape": "64"}
    run = rocmlab.run("aten", timing=False, python=users_python.python, **case)
    local_index.add("lib", "1", files={"lib.py": ""})
    hangs.write_text("")

    found = rocmlab.bisect(run, package="lib", good="1", python=users_python.python)
    assert hangs.read_text() == "x" and found.first_bad is None
    assert "may freeze the machine" in repr(found) and "nobody to ask" in repr(found)

    monkeypatch.setattr(Permission, "_gpu_problem", lambda *args: "")  # it takes an import of torch
    resumed = rocmlab.bisect(run, package="lib", good="1", python=users_python.python)
    assert hangs.read_text() == "x" and "nobody to ask" in repr(resumed)


def test_the_form_asks_once_shows_the_result_and_stops(local_index, users_python):
    for number, source in enumerate(("", "", FAILS), 1):
        local_index.add("lib", str(number), files={"lib.py": source})
    Path("app.py").write_text("import lib")
    form = rocmlab.bisection_form("app.py", package="lib", good="1", bad="3", python=users_python.python)
    status = form.screen.status
    form.start()
    until(lambda: "and about 2 more versions" in status.question.value)
    form.stop()
    until(lambda: not form.running)
    assert form.bisection.unfinished == "it was stopped" and local_index.downloads == []
    form.start()
    until(lambda: status.question.value)
    status.choices["yes"].click()
    until(lambda: not form.running, 200)
    assert form.bisection.first_bad == "3"
