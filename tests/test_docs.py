"""Every `rocmlab` command and every Python block of the manual runs, in order, in a new folder."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rocmlab
from rocmlab.knowledge.switches import general_switches
from tests.ops.planting import around_kernel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The commands that exit 1, by how they start. Every other one exits 0.
FINDINGS = {
    "README.md": ("investigate", "diagnose", "run train.py", "workaround", "capture", "shrink", "report"),
    "explain-an-error.md": ("diagnose",),
    "share-a-result.md": ("run", "report"),
    "test-an-operator.md": ("run", "workaround", "shrink", "script"),
}
MARKS = dict.fromkeys(
    ("share-a-result.md", "test-an-operator.md"), pytest.mark.torch_fault("batchnorm-variance-overflow")
)
# The README's reader has a build that gets one layer wrong, and a program that notices.
FAULT = around_kernel(
    "native_batch_norm.default",
    "y.mul_(2)",
    "x.shape[1] == 11 and not x.is_contiguous() and torch.backends.mkldnn.enabled",
)
TRAIN = """
import torch
x = torch.randn(4, 11, 5, 5).contiguous(memory_format=torch.channels_last)
assert torch.nn.BatchNorm2d(11)(x).std() < 1.5
"""


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    """Each one's words, and the file that its output goes to."""
    shell = "".join(code for kind, code in blocks(page) if kind == "sh").replace("\\\n", " ")
    for line in shell.splitlines():
        if line.startswith("rocmlab "):
            command, _, target = line.partition(" > ")
            words = shlex.split(command, comments=True)[1:]
            yield [sys.executable if word == "PATH" else word for word in words], "".join(target.split()[:1])


def expected(page, words, folder, printed):
    if words[0] == "probe":  # whichever tools this machine has, by the verdict that it prints
        return int("\nFAIL: " in printed)
    if words[0] == "hunt":  # whatever this torch's own faults are, in a run that is whole
        run = rocmlab.load(folder / words[words.index("--out") + 1])
        assert not run.overall_status.gaps
        return int(bool(run.findings))
    return int(" ".join(words).startswith(FINDINGS.get(page.name, ())))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=MARKS.get(page.name, []), id=page.name) for page in PAGES if blocks(page)],
)
def test_the_examples_run(page, cli, plant, tmp_path):
    if page.name == "README.md":
        plant(FAULT)
        (tmp_path / "train.py").write_text(TRAIN, encoding="utf-8")
        shutil.copy(ROOT / "data" / "examples" / "batchnorm.log", tmp_path / "build.log")
    for words, target in commands(page):
        ran = cli(*words, *(["--quick"] if words[0] == "hunt" else []))  # the whole hunt takes minutes
        assert ran.returncode == expected(page, words, tmp_path, ran.stdout), (
            f"{words}\n{ran.stdout}\n{ran.stderr}"
        )
        assert "Traceback" not in ran.stderr or (page.name == "README.md" and "train.py" in words)  # its own
        assert not re.search(r'File ".*rocmlab.(cli|api)|internal error', ran.stderr)
        if target:
            (tmp_path / target).write_text(ran.stdout, encoding="utf-8")
    python = "\n".join(code for kind, code in blocks(page) if kind == "python")
    ran = subprocess.run([sys.executable, "-c", python], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    if page.name == "README.md":
        for fixed in ("fixed.py", "train-investigation/fixed.py"):
            assert subprocess.run([sys.executable, fixed], cwd=tmp_path).returncode == 0


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each one's file, and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [target for target, _ in links(page) if not target.exists()] == []
    assert [(target, name) for target, name in links(page) if name and name not in anchors(target)] == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(PAGES[0])}


def test_the_manual_lists_every_switch():
    manual = (ROOT / "docs" / "reference" / "programs.md").read_text(encoding="utf-8")
    assert [name for name in general_switches() if f"`{name}`" not in manual] == []


@pytest.mark.quick
def test_the_code_map_names_every_room_and_only_files_that_exist():
    code_map, package = (ROOT / "docs" / "code-map.md").read_text(encoding="utf-8"), ROOT / "rocmlab"
    paths = re.findall(r"`(\w+/[\w/-]+\.\w+)`", code_map)
    assert (
        paths and [path for path in paths if not ((package / path).exists() or (ROOT / path).exists())] == []
    )
    rooms = [path.parent.name for path in package.glob("*/__init__.py")]
    assert [room for room in rooms if f"| `{room}` |" not in code_map] == []
