import random

import pytest

from rocmlab.diagnosis import reader
from rocmlab.diagnosis.library_commands.layers import read_layers
from rocmlab.diagnosis.library_commands.writing import library_commands
from rocmlab.engine.plan import make_case
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from tests.diagnosis.log_forms import BYTE_FORMS, TEXT_FORMS, hard_wrapped

ALL_FORMS = {**TEXT_FORMS, **BYTE_FORMS}
CONV = "conv -n 2 -c 4 -H 9 -W 10 -k 6 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 1"
BNORM = "-n 2 -c 4 -H 5 -W 6"
LOG = f"""\
starting; run MIOpenDriver to check a layer
MIOpen(HIP): Command [LogCmdFindConvolution] ./bin/MIOpenDriver {CONV} -F 1 -t 1
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {CONV} -F 1 -t 1
4711 MIOpen(HIP)  0.012: Command [LogCmdConvolution] MIOpenDriver.exe {CONV} -F 1 -t 1 -S 0
MIOpen: Command [LogCmdBNorm] ./bin/MIOpenDriver bnormfp16 {BNORM} -m 1 --forw 1 -b 0 -r 1 -s 1 --layout NHWC
MIOpen: Command [LogCmdBNorm] ./bin/MIOpenDriver bnormfp16fp32 {BNORM} -m 1 --forw 0 -b 1 -s 1 --layout NHWC
MIOpen(OpenCL): Command [LogCmdConvolution] ./bin/MIOpenDriver {CONV} -F 4 -t 1
./bin/MIOpenDriver convbfp16 --batchsize 12 --spatial_dim 3 --in_d 11 --mode trans --in_layout NDHWC \
--fil_layout NDHWC --out_layout NDHWC --conv_stride_d 2 --trans_output_pad_d 1 --in_channels 1344
3 errors so far
./bin/MIOpenDriver pool -n 2 -c 4 -H 8 -W 8 -m max
"""


def summary(log):
    layers, skipped = read_layers(log)
    reasons = [(command.reason, command.count) for command in skipped]
    return [(layer.case, dict(layer.passes)) for layer in layers], reasons


def only_case(log):
    (layer,), skipped = read_layers(log)
    assert not skipped
    return layer.case


@pytest.mark.quick
def test_the_lines_of_one_layer_make_one_case_and_searches_are_not_counted():
    (conv, norm, transposed), (pool,) = read_layers(LOG)
    shape = {"shape": (2, 4, 9, 10), "out_channels": 6, "padding": 1, "bias": False}
    assert conv.case == make_case("conv", shape)
    assert (conv.calls, conv.passes) == (2, {"forward": 2, "weight gradient": 1})
    assert norm.case == make_case("batchnorm", {"shape": (2, 4, 5, 6), "dtype": "fp16", "layout": "nhwc"})
    assert norm.calls == 1
    assert transposed.case["shape"] == (12, 1344, 11, 32, 32)
    assert (transposed.case["transposed"], transposed.case["output_padding"]) == (True, (1, 0, 0))
    assert pool.command == "MIOpenDriver pool -n 2 -c 4 -H 8 -W 8 -m max"


@pytest.mark.parametrize("form", ALL_FORMS)
@pytest.mark.quick
def test_every_log_form_gives_the_same_layers(form):
    assert summary(ALL_FORMS[form](LOG)) == summary(LOG)


@pytest.mark.parametrize("trim", [False, True])
def test_a_wrap_may_fall_anywhere(trim):
    for width in range(20, 140):
        wrapped = hard_wrapped(width)(LOG)
        text = "\n".join(line.strip() for line in wrapped.splitlines()) if trim else wrapped
        assert summary(text) == summary(LOG), width


@pytest.mark.parametrize("form", ["hard-wrapped", "one-line", "crlf"])
def test_a_command_may_straddle_chunks(form, monkeypatch):
    expected = summary(LOG * 40)
    monkeypatch.setattr(reader, "CHUNK", 301)
    assert summary(TEXT_FORMS[form](LOG * 40)) == expected


@pytest.mark.parametrize(
    ("command", "axes"),
    [
        (f"bnorm {BNORM} -M 1 --forw 2 -b 0 -s 1", {"mode": "eval", "backward": False}),
        (f"bnorm {BNORM} -m 1 -I 0 --forw 2 -b 0 -r 1", {"mode": "eval", "running_stats": True}),
        (f"bnorm {BNORM} -m 1 --forw 1 -b 0 -r 1", {"running_stats": False}),
        (f"bnorm {BNORM} -m 1 --forw 1 -b 1", {"backward": False}),
        (f"bnormbfp16fp32 {BNORM} -m 1 -F 0 -b 1", {"dtype": "bfloat16", "param_dtype": "mixed"}),
        (f"bnorm {BNORM} -D 3 -m 1 -L NDHWC", {"shape": (2, 4, 3, 5, 6), "layout": "channels_last"}),
        ("bnorm -n 8 -c 4 -H 1 -W 1 -m 0 --forw 1", {"shape": (8, 4)}),
        ("conv -n 1 -n 2", {"shape": (2, 3, 32, 32), "out_channels": 32, "mode": "train"}),
        ("conv -n 2 --conv_stride_d 0 --dilation_d 0 -F 1 -M 0", {"mode": "eval", "tf32": True}),
        ("conv -_ 3 -! 4 -@ 1 -$ 0 -# 2 -^ 1 -b 1", {"kernel": (1, 3, 3), "stride": (2, 1, 1), "bias": True}),
        ("conv -y 5 -x 3 -z same", {"padding": (2, 1)}),
        ("conv -p 2 -q 2 --pad_mode valid", {"padding": (0,)}),
        ("conv -y 1 -x 1 -I NHWC -O NHWC", {"layout": "channels_last", "weight_layout": "same"}),
        ("conv -f NHWC -O NHWC", {"layout": "contiguous", "weight_layout": "channels_last"}),
        ("conv -n 7 \\\n   -c 5 ^\n -H 12 `\n -W 13\n- a list item", {"shape": (7, 5, 12, 13)}),
    ],
)
def test_dialects(command, axes):
    case = only_case(f"MIOpenDriver {command}")
    assert {name: case[name] for name in axes} == axes


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("convint8 -n 1", "int8"),
        ("gemm -m 4 -n 4", "neither"),
        (f"bnorm {BNORM} --forw 1", "per-activation"),
        (f"bnorm {BNORM} -f 3 -x 1.5 -y 0 -z 0 -m 1", "fused activation"),
        (f"bnorm {BNORM} -m 1 -A 0.5", "blends"),
        (f"bnorm {BNORM} -m 1 -I 1 --forw 2", "inverse variance"),
        ("conv -I CHWN", "CHWN"),
        ("conv -I NHWC -f NHWC", "output's layout"),
        ("conv -c 3 -g 2", "must divide"),
        ("conv -H 2 -y 5", "leaves no output"),
        ("conv -n -4", "from 1"),
        ("conv -n 1.5", "whole number"),
        ("conv -n 12abc -c 4", "-n has no value"),
        ("conv -n 2 -c", "-c has no value"),
        ("conv -F 12", "--forw is 12"),
        ("conv -n 2 --from_the_future 1 -c 4", "--from_the_future"),
    ],
)
def test_a_command_that_cannot_be_expressed_is_listed_with_its_reason(command, reason):
    layers, (skipped,) = read_layers(f"MIOpenDriver {command}\n" * 2)
    assert not layers
    assert reason in skipped.reason
    assert (skipped.command, skipped.count) == (f"MIOpenDriver {command}", 2)


def test_a_cut_line_is_not_completed_with_defaults():
    assert summary("MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 2 -c 4") == (
        [],
        [("the line is cut short", 1)],
    )


def test_a_layer_that_was_only_searched_for_is_kept():
    (layer,), _ = read_layers(f"MIOpen(HIP): Command [LogCmdFindConvolution] MIOpenDriver {CONV} -F 2 -t 1")
    assert (layer.calls, layer.case["mode"]) == (0, "train")


def drawn_case(rng, loggable):
    """Return a random case; with `loggable`, only what a command can say."""
    dimensions = rng.randint(2 if loggable else 1, 3)

    def sizes(least, most):
        values = tuple(rng.randint(least, most) for _ in range(dimensions))
        return values[:1] if len(set(values)) == 1 else values

    groups, least = rng.randint(1, 4), 2 if loggable else 1
    shape = (
        rng.randint(2, 300),
        groups * rng.randint(least, 9),
        *rng.choices(range(least, 40), k=dimensions),
    )
    layouts = ["contiguous", "channels_last"]
    if not loggable:
        layouts.append("strided")
    axes = {
        "shape": shape,
        "dtype": rng.choice(["float32", "float16", "bfloat16"]),
        "layout": rng.choice(layouts),
        "mode": rng.choice(["train", "eval"]),
    }
    if rng.random() < 0.4:
        training = axes["mode"] == "train"
        more = {
            "backward": training and rng.random() < 0.5,
            "running_stats": not training or rng.random() < 0.5,
        }
        return make_case("batchnorm", {**axes, **more})
    transposed = rng.random() < 0.3
    axes.update(kernel=sizes(1, 5), stride=sizes(1, 3), padding=sizes(0, 3), dilation=sizes(1, 2))
    axes.update(out_channels=groups * rng.randint(1, 9), groups=groups, transposed=transposed)
    axes.update(output_padding=sizes(0, transposed), bias=not loggable)
    axes.update(tf32=axes["dtype"] == "float32" and rng.random() < 0.5)
    return make_case("conv", axes)


@pytest.mark.parametrize("loggable", [True, False])
def test_round_trip(loggable):
    rng, checked = random.Random(4), 0
    while checked < 500:
        try:
            case = drawn_case(rng, loggable)
        except LabError:
            continue
        commands = library_commands(case)
        read_back = only_case("\n".join(commands))
        assert library_commands(read_back) == commands
        assert read_back == case or not loggable
        checked += 1


@pytest.mark.quick
def test_a_case_without_a_command_says_why():
    assert library_commands(make_case("conv", {"dtype": "float64"})) == [
        "# No MIOpenDriver command: MIOpen has no float64."
    ]
    assert "float32" in library_commands(make_case("batchnorm", {"dtype": "fp16", "param_dtype": "same"}))[0]
    assert library_commands(make_case("eig", {})) == []


@pytest.mark.quick
def test_text_in_a_run_file_never_reaches_a_command():
    case = Case("conv", {**make_case("conv", {}).axes, "groups": "1; echo hello"})
    assert library_commands(case) == ["# No MIOpenDriver command: the case is not valid."]
