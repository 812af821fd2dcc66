import shlex
import subprocess
import sys

import pytest

from rocmlab.engine.plan import expand, make_case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Latency, Result
from rocmlab.ops import operators
from rocmlab.ops.batchnorm.matrix import TESTS
from rocmlab.studies import conv, eig, hunt, reported
from rocmlab.studies.catalog import STUDIES, hunt_recipe, study_recipe
from rocmlab.studies.reported_figures import reported_figures
from rocmlab.views.case_command import command_for

LISTED = [op.name for op in operators().values() if op.listed]
CPU, ROCM = Machine(), Machine(kind="rocm")


@pytest.mark.parametrize("machine", [CPU, ROCM])
@pytest.mark.parametrize(
    "recipe", [*map(study_recipe, STUDIES), *map(hunt_recipe, LISTED)], ids=lambda recipe: recipe.title
)
def test_a_quick_plan_is_a_smaller_one(recipe, machine):
    quick, full = recipe.cases(machine, True), recipe.cases(machine, False)
    assert 0 < len(quick) < len(full) <= 1000
    assert {case.op for case in full} <= set(recipe.ops)


@pytest.mark.quick
def test_the_matrix_is_crossed_where_the_variables_are_read_or_when_asked():
    matrix = study_recipe("matrix")
    assert [len(matrix.cases(machine, False)) for machine in (CPU, ROCM)] == [60, 240]
    assert len(set(matrix.cases(CPU, False, "PYTORCH_MIOPEN_SUGGEST_NHWC=0,1,unset"))) == 180
    assert set(reported_figures().matrix.skipped) <= set(TESTS)


def test_the_table_of_studies_imports_none_of_them():
    """`rocmlab --help` reads it."""
    code = (
        "import sys, rocmlab.studies.catalog; print(*(name for name in sys.modules if '.studies.' in name))"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert loaded.stdout.split() == ["rocmlab.studies.catalog"]


def test_the_layers_are_resnet50s():
    assert len(conv.RESNET50) == 23
    assert conv.ConvLayer(1024, (14, 14), 2048, (1,), (2,)) in conv.RESNET50
    assert {len(case["shape"]) for case in conv.plan(CPU, True)} == {4, 5}


def test_every_probe_has_cases_and_cites_known_reports():
    assert sum(len(hunt.probes(op)) > 1 for op in LISTED) == len(LISTED)
    ids = {report.id for report in reported.public_reports()}
    for op in LISTED:
        for probe in hunt.probes(op):
            assert set(probe.reports) <= ids, probe.about
            for axes in probe.each:  # an impossible item would be left out in silence
                assert probe.model_copy(update={"each": (axes,)}).cases(op, CPU), axes


def test_every_report_on_an_operator_of_ours_is_a_case_whose_command_gives_it_back():
    assert len({report.id for report in reported.public_reports()}) == 61
    assert [report.id for report in reported.public_reports() if not report.cases] == [
        "cuda-syncbn-half-counts"
    ]
    for case in (case for report in reported.public_reports() for case in report.cases):
        _, _, op, *words = shlex.split(command_for(case))
        pairs = [(flag[2:].replace("-", "_"), value) for flag, value in zip(words[::2], words[1::2])]
        env = [value for name, value in pairs if name == "env"]
        assert expand(op, {name: value for name, value in pairs if name != "env"}, env) == [case]


@pytest.mark.quick
def test_a_cliff_is_a_step_that_the_work_does_not_explain():
    times = {8: 10, 16: 80, 32: 600, 33: 9000, 64: 9500, 65: 900}
    results = [
        Result(make_case("eig", {"shape": (1, n, n)}), "pass", latency=Latency(us)) for n, us in times.items()
    ]
    (curve,) = eig.curves_of(results)
    assert [(a.n, b.n) for a, b in curve.cliffs] == [(32, 33), (64, 65)]


def test_a_command_is_quoted_for_windows_too_unless_a_shell_would_expand_it():
    assert command_for(make_case("aten", {"arguments": "x, [2, 2]"})).endswith('--arguments "x, [2,2]"')
    assert '"$(' not in command_for(make_case("aten", {}, {"A": "$(ls)"})).replace("A=", "")


def test_even_a_quick_hunt_has_the_case_whose_weight_gradient_is_garbage_with_avx512():
    geometry = {"shape": "4x40x4x3x3", "out_channels": 56, "kernel": 5, "padding": 2, "groups": 8}
    assert make_case("conv", {**geometry, "dtype": "bfloat16", "layout": "channels_last"}) in hunt.plan(
        "conv", CPU, True, 1
    )


def test_a_quick_study_of_the_reports_counts_every_call_of_a_repeated_solve():
    repeated = [case for case in reported.plan(CPU, True) if case.op == "eigh" and case.get("calls")]
    assert [case["shape"] for case in repeated] == [(3, 40, 40)]
