"""A shell script and a notebook, from `investigate` to the file that keeps the fix."""

import subprocess
import sys
from pathlib import Path

from tests.programs import notebook_text

LAYER = "import os, sys, torch\nmodel = torch.nn.Linear(4, 4, bias=False)\nmodel.weight.data.fill_(128)\n"
OVERFLOW = (
    'y = model.half()(torch.full((2, 4), 128.0).half())\nprint("mean", y.float().div(1024).mean().item())\n'
)
SCRIPT = f"""#!/bin/bash
cd "$(dirname "$0")"
export HF_TOKEN=hunter22secret MIOPEN_FIND_MODE=2
echo updated > updated
git pull -q 2> /dev/null
{sys.executable} -s ../train.py --steps 1 "$@"
"""


def test_a_shell_script_gets_a_fixed_copy(investigate, tmp_path):
    (tmp_path / "my app").mkdir()
    (tmp_path / "my app/run.sh").write_text(SCRIPT)
    checks = "assert sys.flags.no_user_site and sys.argv[1] == '--steps'\n"
    checks += "print(os.environ['HF_TOKEN'], file=sys.stderr)\n"
    answer = investigate(LAYER + checks + OVERFLOW, "my app/run.sh", python=None)
    assert answer.outcome == "overflow" and answer.workaround.proven
    assert answer.machine.env["MIOPEN_FIND_MODE"] == "2"  # so the workers had it, and the search may unset it
    assert "Run fixed.sh, a copy of run.sh" in repr(answer) and "git (run.sh, line 5)" in " ".join(
        answer.notes
    )
    assert not (tmp_path / "my app/updated").exists()
    assert [path.name for path in Path("out").iterdir() if b"hunter22" in path.read_bytes()] == ["fixed.sh"]
    assert subprocess.check_output([answer.files["fixed.sh"]], cwd="/", text=True) == "mean 64.0\n"


def test_a_notebook_gets_a_first_cell(investigate, tmp_path):
    (tmp_path / "train.ipynb").write_text(notebook_text("!pip install nothing", LAYER, "\n" + OVERFLOW))
    answer = investigate("", "train.ipynb")
    assert answer.workaround.proven and answer.culprit.site.line == "cell 3, line 2"
    assert "Paste first_cell.py" in " ".join(repr(answer).split())
    cell = answer.files["first_cell.py"].read_text()
    assert (
        subprocess.check_output([sys.executable, "-c", cell + LAYER + OVERFLOW], text=True) == "mean 64.0\n"
    )
