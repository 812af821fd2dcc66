import pytest

from rocmlab import LabError
from rocmlab.engine.plan import expand, make_case
from rocmlab.knowledge.variables import env_grid, require_listed, variables, why_variable_is_ignored
from rocmlab.model.machine import Machine
from rocmlab.views.case_command import command_for

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "shape", ["2x3x4", "2 X 3 X 4", "2,3,4", "(2, 3, 4)", (2, 3, 4), [2, 3, 4], [[2, 3, 4]]]
)
def test_a_shape_can_be_spelt_many_ways(shape):
    assert [case["shape"] for case in expand("batchnorm", {"shape": shape})] == [(2, 3, 4)]


def test_axes_multiply_and_variables_stay_together():
    cases = expand("conv", {"shape": "2x4x8x8,1x4x8x8", "stride": "1,2x1"}, {"A": [0, None]})
    assert [case.env["A"] for case in cases] == ["0"] * 4 + [None] * 4
    assert [case["stride"] for case in cases[:2]] == [(1,), (2, 1)]


def test_aliases_are_stored_under_one_name():
    case = make_case("batchnorm", {"dtype": "torch.bfloat16", "layout": "NHWC", "vendor": "false"})
    assert (case["dtype"], case["layout"], case["vendor"]) == ("bfloat16", "channels_last", False)


@pytest.mark.parametrize(
    ("op", "axes", "says"),
    [
        ("batchnrom", {}, "did you mean batchnorm"),
        ("batchnorm", {"layuot": "x"}, "did you mean layout"),
        ("batchnorm", {"dtype": "float8"}, "choose from float32"),
        ("batchnorm", {"shape": "1x4x1x1"}, "one value per channel"),
        ("batchnorm", {"shape": "4x0x2"}, "from 1"),
        ("batchnorm", {"shape": "4xx2"}, "whole numbers"),
        ("batchnorm", {"shape": (4, 2.5)}, "whole numbers"),
        ("batchnorm", {"shape": "2x2x2x2x2x2"}, "6 dimension"),
        ("batchnorm", {"dtype": []}, "at least one"),
        ("batchnorm", {"seed": range(1000), "eps": range(1, 1000)}, "limit is 100,000"),
        ("eig", {"shape": "3x4"}, "not square"),
        ("conv", {"shape": "1x4x2x2"}, "no output"),
        ("conv", {"groups": 5}, "must divide"),
        ("conv", {"kernel": "3x3x3"}, "1 or 2 sizes"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(op, axes, says):
    with pytest.raises(LabError, match=says) as caught:
        expand(op, axes)
    assert "\n" not in str(caught.value)


def test_variable_lists():
    grid = env_grid(["A=0,1,unset", r"B=x\,y,z=1", "HIP_VISIBLE_DEVICES=0,1", "HIP_VISIBLE_DEVICES=unset"])
    assert grid == {"A": ["0", "1", None], "B": ["x,y", "z=1"], "HIP_VISIBLE_DEVICES": ["0,1", None]}
    assert env_grid("A=1 B=a b") == {"A": ["1"], "B": ["a b"]}


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ("PYTORCH_MIOPEN_SUGGEST_NHWC=true", "0 or 1"),
        ("HSA_OVERRIDE_GFX_VERSION=gfx1100", "major.minor.stepping"),
        ("HSA_OVERRIDE_GFX_VERSION_1=11", "major.minor.stepping"),
        ("OMP_NUM_THREADS", "NAME=VALUE"),
        ("A B=1", "name"),
    ],
)
def test_an_illegal_variable_is_refused(setting, says):
    with pytest.raises(LabError, match=says):
        env_grid([setting])


def test_every_suggested_value_is_legal():
    assert not [name for name, v in variables().items() for value in v.choices if v.refusal(name, value)]


def test_ignored_variables_say_why():
    name = "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM"
    assert "ROCm" in why_variable_is_ignored(name, Machine(kind="cuda", torch="2.11.0"), "batchnorm")
    assert "2.8" in why_variable_is_ignored(name, Machine(kind="rocm", torch="2.8.0+rocm6.4"), "batchnorm")
    assert "conv" in why_variable_is_ignored(name, Machine(kind="rocm", torch="2.10.0"), "conv")
    assert not why_variable_is_ignored(name, Machine(kind="rocm", torch="2.10.0a0+git"), "batchnorm")


def test_a_strangers_variables_need_a_flag():
    require_listed(["OMP_NUM_THREADS"], allowed=False)
    require_listed(["LD_PRELOAD"], allowed=True)
    with pytest.raises(LabError, match=r"LD_PRELOAD.*--allow-env"):
        require_listed(["LD_PRELOAD"], allowed=False)


def test_close_numbers_keep_apart_in_labels_and_commands():
    shifts = [250.0001, 250.0002, 1e7 + 1, 1e7 + 2]
    cases = expand("batchnorm", {"shift": shifts}, None)
    assert len({case.label() for case in cases}) == len(shifts)
    assert [float(command_for(case).partition("--shift ")[2].split()[0]) for case in cases] == shifts
