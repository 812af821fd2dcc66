"""The real MIOpenDriver runs the commands that we print, and MIOpen logs the layer that we meant."""

import pytest

from rocmlab.diagnosis.library_commands.writing import library_commands
from rocmlab.engine.plan import make_case

LAST, TRAIN = {"layout": "channels_last"}, {"mode": "train"}
IMAGE, LINE, VOLUME = {"shape": (2, 4, 9, 11)}, {"shape": (2, 4, 11)}, {"shape": (2, 4, 7, 9, 11)}
UNEVEN = {"kernel": (3, 2), "stride": (2, 3), "padding": (1, 0), "dilation": (1, 2), "out_channels": 6}
DEEP = {"kernel": (2, 3, 4), "stride": (3, 2, 1), "padding": (0, 1, 2), "dilation": (2, 1, 1)}
CASES = [
    ("batchnorm", {**IMAGE, **TRAIN, "backward": True}),
    ("batchnorm", {**IMAGE, **LAST, "dtype": "float16", "mode": "eval", "backward": False}),
    ("batchnorm", {**LINE, **TRAIN, "backward": False, "running_stats": False}),
    ("batchnorm", {"shape": (8, 4), **TRAIN, "backward": False}),
    ("batchnorm", {**VOLUME, **LAST, **TRAIN, "dtype": "bfloat16", "backward": True}),
    ("conv", {**IMAGE, **UNEVEN, **TRAIN}),
    ("conv", {**IMAGE, **UNEVEN, **LAST, "dtype": "float16", "groups": 2}),
    ("conv", {**IMAGE, "dtype": "bfloat16", "groups": 4, "out_channels": 4}),
    ("conv", {**LINE, "kernel": 3, "stride": 2, "padding": 1}),
    ("conv", {**VOLUME, **DEEP, **TRAIN}),
    ("conv", {**VOLUME, **DEEP, **LAST, "dtype": "bfloat16"}),
    ("conv", {**IMAGE, **UNEVEN, **TRAIN, "transposed": True, "output_padding": (1, 2)}),
    ("conv", {**LINE, "transposed": True, "stride": 2, "output_padding": 1, "groups": 2}),
    ("conv", {**VOLUME, **DEEP, **LAST, "transposed": True, "output_padding": (2, 1, 0), "dtype": "float16"}),
]


def logged(driver, command):
    """The flags of MIOpen's first call, which it logs before it compiles. Else what the driver output."""
    output = ""
    with driver(command.removeprefix("MIOpenDriver "), MIOPEN_ENABLE_LOGGING_CMD="1") as running:
        for line in running.stdout:
            if "Command [LogCmd" in line:
                running.kill()
                return flags_of(line.partition("./bin/")[2])
            output += line
    return output


def flags_of(command):
    words = command.split()
    return dict(zip(words[::2], words[1::2]))


def as_logged(flags):
    """MIOpen 3.5.1's logger has ways of its own."""
    if flags["MIOpenDriver"].startswith("bnorm"):
        swapped = {"-r": "-s", "-s": "-r"} if flags["--forw"] == "2" else {}
        return {"--layout": "NCHW", **{swapped.get(flag, flag): value for flag, value in flags.items()}}
    if flags["-m"] == "trans":
        flags = {**flags, "-k": str(int(flags["-k"]) // int(flags["-g"]))}
    return {flag: value for flag, value in flags.items() if flag not in ("-X", "-Y", "--trans_output_pad_d")}


@pytest.mark.parametrize(("op", "axes"), CASES)
def test_miopen_gets_the_layer_that_the_command_names(driver, op, axes):
    commands = library_commands(make_case(op, {"mode": "eval", **axes}))
    assert commands
    for command in commands:
        assert logged(driver, command) == as_logged(flags_of(command))


def test_a_flag_that_the_driver_lacks_is_noticed(driver):
    (command,) = library_commands(make_case("conv", {**IMAGE, "mode": "eval"}))
    assert "not found" in logged(driver, f"{command} --no_such_flag 1").lower()


def test_tf32_names_the_release_that_lacks_it(driver):
    remark, command = library_commands(make_case("conv", {**IMAGE, "mode": "eval", "tf32": True}))
    assert remark.startswith("# -M 0") and "ROCm 7.2" in remark
    assert "M Not Found" in logged(driver, command)
    assert logged(driver, without := command.removesuffix(" -M 0")) == flags_of(without)
