import sys
from types import SimpleNamespace

from rocmlab.engine.plan import expand
from rocmlab.views.studies.commands import command


def test_in_a_notebook_a_case_is_a_call_that_makes_that_case(monkeypatch):
    axes = {"function": "aten.sum.dim_IntList", "arguments": "x, [0, 1]", "shape": "4x5", "dtype": "float16"}
    (case,) = expand("aten", axes, [r"A=x\,y", "B=unset"])
    assert command(case).startswith("rocmlab run aten --function aten.sum.dim_IntList ")
    monkeypatch.setitem(sys.modules, "ipykernel.kernelapp", sys)
    planner = SimpleNamespace(run=lambda op, env, **axes: expand(op, axes, env))
    assert eval(command(case), {"rocmlab": planner}) == [case]
