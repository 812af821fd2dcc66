import subprocess
import sys
from types import SimpleNamespace

from rocmlab.engine.plan import expand
from rocmlab.model import shell
from rocmlab.privacy.redact import Redactor
from rocmlab.views.case_command import command_for


def test_in_a_notebook_a_case_is_a_call_that_makes_that_case(monkeypatch):
    axes = {"function": "aten.sum.dim_IntList", "arguments": "x, [0, 1]", "shape": "4x5", "dtype": "float16"}
    (case,) = expand("aten", axes, [r"A=x\,y", "B=unset"])
    assert command_for(case).startswith("rocmlab run aten --function aten.sum.dim_IntList ")
    monkeypatch.setitem(sys.modules, "ipykernel.kernelapp", sys)
    planner = SimpleNamespace(run=lambda op, env, **axes: expand(op, axes, env))
    assert eval(command_for(case), {"rocmlab": planner}) == [case]


def test_a_command_still_runs_once_the_home_folder_is_redacted(tmp_path, monkeypatch):
    (folder := tmp_path / "qzvikram/R&D a(1)").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder.parent))
    line = Redactor()(shell.in_folder(str(folder), "pwd", "bash"))
    assert "qzvikram" not in line
    assert subprocess.check_output(["sh", "-c", line], text=True) == f"{folder}\n"
