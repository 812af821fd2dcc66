import itertools
import json
import subprocess
import sys

import pytest

import rocmlab
from rocmlab.diagnosis.dispatch_facts import LAYOUT_VARIABLES, PREDICTED_OPS
from rocmlab.diagnosis.prediction import DispatchRules, TorchBuild, difference_from_prediction, predict
from rocmlab.engine.plan import make_case
from rocmlab.knowledge import files
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result
from rocmlab.ops.core.dispatch import suggests_channels_last
from rocmlab.ops.core.tensors import strides_of
from rocmlab.views.remarks import remarks_on
from rocmlab.views.result import result_html

BN, CONV = LAYOUT_VARIABLES["batchnorm"], LAYOUT_VARIABLES["conv"]
LAST = {"layout": "channels_last"}
LAST_3D = {**LAST, "shape": "2x8x4x4x4"}
OLD, NEW = "2.5.1,2.6.0,2.7.1", "2.9.1,2.10.0,2.11,2.12,2.13,2.14.1,main"
ALL = f"{OLD},2.8.0,{NEW}"
ON_CPU = "lapack (on the CPU)"


def predicted(field, op, torch, rocm, **options):
    predictions = rocmlab.why(op, torch=torch, rocm=rocm, **options).predictions
    return {getattr(prediction, field).value for prediction in predictions}


@pytest.mark.parametrize(
    ("torch", "rocm", "options", "backend"),
    [
        (ALL, "6.2,7.0", {"dtype": "float32,float16", "shape": "4x8x2,4x8x2x2,4x8x2x2x2"}, "miopen"),
        (ALL, "7.0", {"mode": "eval"}, "miopen"),
        (ALL, "7.0", {"running_stats": False}, "miopen"),
        (ALL, "7.0", {"vendor": False}, "native"),
        (ALL, "7.0", {"shape": "4x8"}, "native"),
        (ALL, "7.0", {"dtype": "float64"}, "native"),
        (ALL, "7.0", {"affine": False}, "native"),
        (ALL, "7.0", {"dtype": "float16,bfloat16", "param_dtype": "same"}, "native"),
        (OLD, "6.4,7.0", {"dtype": "bfloat16"}, "native"),
        (f"2.8,{NEW}", "6.3", {"dtype": "bfloat16"}, "native"),
        (f"2.8,{NEW}", "6.4,7.0", {"dtype": "bfloat16"}, "miopen"),
        (f"{OLD},2.8", "7.0", {**LAST, "env": f"{BN}=0,1,unset"}, "native"),
        (NEW, "7.0,7.2.1,10.0", {**LAST, "env": f"{BN}=1,unset {CONV}=0,1"}, "miopen"),
        (NEW, "7.0", LAST_3D, "miopen"),
        (NEW, "7.0", {**LAST, "env": f"{BN}=0"}, "native"),
        (NEW, "6.4", {**LAST, "env": f"{BN}=1,unset"}, "native"),
        (NEW, "6.5", LAST, "unknown"),
        ("2.8", "7.0", {**LAST, "shape": "4x8x16"}, "miopen"),  # 3-D strides suggest nothing
        ("2.8", "7.0", {"shape": "4x8x2x2", "strides": "64x2x32x16"}, "native"),  # channels_last with gaps
        ("2.4,2.15,3.0", "7.0", {}, "unknown"),
        ("2.6", "7.0", {**LAST, "fork": True, "env": f"{BN}=0,unset"}, "native"),
        ("2.6", "7.0", {**LAST, "fork": True, "env": f"{BN}=1"}, "miopen"),
        ("2.6", "6.4", {**LAST, "fork": True, "env": f"{BN}=1"}, "native"),
        ("2.7", "7.0", {**LAST, "fork": True, "env": f"{BN}=1,unset"}, "miopen"),
        ("2.7", "7.0", {**LAST, "fork": True, "env": f"{BN}=0"}, "native"),
        ("2.7", "6.4", {**LAST, "fork": True}, "native"),
        ("2.6,2.7", "7.0", {**LAST_3D, "fork": True, "env": f"{BN}=1"}, "unknown"),
        ("2.6,2.7", "6.4", {"dtype": "bfloat16", "fork": True}, "miopen"),
        ("2.6,2.7", "6.3", {"dtype": "bfloat16", "fork": True}, "native"),
        ("2.6,2.7", "6.4", {"dtype": "bfloat16", "param_dtype": "same", "fork": True}, "native"),
        ("2.8,2.9", "7.0", {**LAST, "fork": True}, "unknown"),
    ],
)
def test_batchnorm_backend(torch, rocm, options, backend):
    assert predicted("backend", "batchnorm", torch, rocm, **options) == {backend}


@pytest.mark.parametrize(
    ("torch", "options", "backend"),
    [
        (ALL, {"dtype": "float32,float16,bfloat16", "transposed": "on,off", "groups": "1,32"}, "miopen"),
        (ALL, {"dilation": 2}, "miopen"),
        (ALL, {"dilation": "1x2", "groups": 2}, "native"),
        (ALL, {"dtype": "float64"}, "native"),
        (ALL, {"vendor": False}, "native"),
        ("2.6", {"shape": "1x32x9000x9000"}, "native"),
        ("2.9", {"shape": "1x32x9000x9000"}, "unknown"),
        (ALL, {"shape": "100x32x900x900"}, "miopen"),  # the batch can be split
    ],
)
@pytest.mark.quick
def test_conv_backend(torch, options, backend):
    assert predicted("backend", "conv", torch, "7.0", **options) == {backend}


@pytest.mark.parametrize(
    ("torch", "rocm", "options", "layout"),
    [
        (ALL, "7.0", {"env": f"{CONV}=1"}, "contiguous"),
        (ALL, "6.2,7.0", {**LAST, "weight_layout": "same,contiguous", "env": f"{CONV}=1"}, "channels_last"),
        (ALL, "7.0", {"weight_layout": "channels_last", "env": f"{CONV}=1"}, "channels_last"),
        (ALL, "7.0", {**LAST, "env": f"{CONV}=0"}, "contiguous"),
        (f"{OLD},2.8,2.11,2.12,2.13,2.14", "7.0", LAST, "contiguous"),
        ("2.9,2.10", "7.0", LAST, "channels_last"),
        ("2.9,2.10", "6.4", LAST, "contiguous"),
        (f"{OLD},2.8", "7.0", {**LAST_3D, "env": f"{CONV}=1"}, "contiguous"),
        (NEW, "6.4", {**LAST_3D, "env": f"{CONV}=1"}, "channels_last"),
        ("2.7", "7.0", {**LAST_3D, "fork": True, "env": f"{CONV}=1"}, "unknown"),
        ("2.9", "7.0", {**LAST, "fork": True}, "unknown"),
    ],
)
def test_conv_layout(torch, rocm, options, layout):
    assert predicted("layout", "conv", torch, rocm, **options) == {layout}


@pytest.mark.parametrize(
    ("ops", "torch", "rocm", "options", "backend"),
    [
        ("eig eigvals", f"{OLD},2.8,2.9", "7.0", {"shape": "2048x2048"}, ON_CPU),
        ("eig eigvals", f"{OLD},2.8,2.9", "7.0", {"shape": "2049x2049"}, "magma"),
        ("eig eigvals", "2.10,2.11,2.12,2.13", "7.0,7.14", {"library": "default,cusolver"}, "magma"),
        ("eig eigvals", "2.14", "7.2,7.13", {}, "magma"),
        ("eig eigvals", "2.14,main", "7.14,10.0", {}, "hipsolver"),
        ("eig eigvals", "main", "7.2", {}, "error"),
        ("eig eigvals", "2.9", "7.0", {"fork": True}, "unknown"),
        ("eigh eigvalsh", ALL, "6.2,7.14", {}, "hipsolver"),
        ("eigh eigvalsh", "2.6", "6.2", {"library": "magma"}, "magma"),
        ("eigh eigvalsh", "main", "7.14", {"library": "magma"}, "hipsolver"),
        ("eig eigh", ALL, "7.0", {"via": "cpu"}, "lapack"),
    ],
)
def test_eig_backend(ops, torch, rocm, options, backend):
    for op in ops.split():
        assert predicted("backend", op, torch, rocm, **options) == {backend}


def test_eigenvectors_are_row_major_and_eighs_are_not_verified():
    layouts = {op: predicted("layout", op, ALL, "7.14") for op in ("eig", "eigh", "eigvals")}
    assert layouts == {"eig": {"contiguous"}, "eigh": {"unknown"}, "eigvals": {"none"}}


def test_some_rule_always_decides():
    grids = {
        "batchnorm": {"layout": "contiguous,channels_last,strided", "env": f"{BN}=0,1,unset"},
        "conv": {"layout": "contiguous,channels_last,strided", "env": f"{CONV}=0,1,unset"},
    }
    for op, fork in itertools.product(PREDICTED_OPS, (False, True)):
        grid = grids.get(op, {"library": "default,magma"})
        predictions = rocmlab.why(op, torch=ALL, rocm="6.2,6.5,7.14", fork=fork, **grid).predictions
        assert all(prediction.backend.source and prediction.layout.source for prediction in predictions)


def test_the_suggested_layout_is_torchs():
    shapes = [shape for rank in (4, 5) for shape in itertools.product((1, 3), repeat=rank)]
    layouts = ("contiguous", "channels_last", "strided", "column_major")
    tensors = [(shape, strides_of(shape, layout)) for shape in shapes for layout in layouts]
    tensors += [(shape, [2 * s for s in strides_of(shape, "channels_last")]) for shape in shapes]
    # Upsampling allocates its output in the format that the input suggests.
    source = (
        "import json, sys, torch\n"
        "print([not torch.nn.functional.interpolate(torch.empty_strided(*t), scale_factor=2).stride(-1) == 1"
        " for t in json.load(sys.stdin)])"
    )
    tensors = [tensor for tensor in tensors if tensor[0][1] > 1]
    torchs_answer = subprocess.run(
        [sys.executable, "-c", source], input=json.dumps(tensors).encode(), capture_output=True
    )
    assert torchs_answer.stdout.decode().strip() == str(
        [suggests_channels_last(*tensor) for tensor in tensors]
    )


def test_notes():
    assert "backward pass is native" in rocmlab.why("batchnorm", mode="eval").predictions[0].notes[0]
    case = Case("batchnorm", make_case("batchnorm", LAST).axes, {BN: "false"})
    prediction = predict(case, TorchBuild.of("2.9.1", "7.0"))
    assert prediction.backend.value == "miopen"
    assert "treats it as unset" in prediction.notes[0]


def test_rocm_is_read_from_the_torch_version():
    assert predicted("backend", "batchnorm", "2.9.1+rocm6.4", None, **LAST) == {"native"}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"torch": "latest"}, "version such as"), ({"torch": 2.10}, "as text"), ({"rocm": []}, "at least one")],
)
def test_bad_versions(options, message):
    with pytest.raises(LabError, match=message):
        rocmlab.why("conv", **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{ vendor =", "{ vendr =", "unknown fact"),
        ('["float64"]', '["float65"]', "unknown dtype"),
        ('source = "env"', 'source = "nowhere"', "unknown source"),
        ('torch = "<2.8"', 'torch = "2.8"', "specifier"),
    ],
)
def test_a_mistake_in_the_rules_is_refused(tmp_path, old, new, message):
    path = tmp_path / "dispatch.toml"
    path.write_text((DATA / path.name).read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(LabError, match=message):
        files.read(path, DispatchRules)


def rocm(torch="2.9.1+rocm7.2.1", **fields):
    return Machine(name="cuda:0", kind="rocm", torch=torch, hip="7.2.53211", **fields)


@pytest.mark.quick
def test_a_difference_from_the_prediction_is_shown():
    result = Result(make_case("batchnorm", LAST), "pass", "native")
    message = "Observed backend native, but predicted miopen"
    assert any(message in remark for remark in remarks_on(rocmlab.Run((rocm(),), (result,))))
    assert message in result_html(result, rocm())
    assert not difference_from_prediction(result, rocm(env={BN: "0"}))
    assert not difference_from_prediction(result, Machine(kind="cuda", torch="2.9.1"))
    assert not difference_from_prediction(Result(Case("batchnorm", {"shape": "?"}), "pass", "native"), rocm())


@pytest.mark.quick
def test_other_differences():
    fork = Result(make_case("batchnorm", LAST), "pass", "miopen")
    assert "fork do predict it" in difference_from_prediction(fork, rocm("2.7.1"))
    conv = Result(make_case("conv", LAST), "pass", "miopen", details={"output_layout": "contiguous"})
    assert "layout contiguous, but predicted channels_last" in difference_from_prediction(conv, rocm())
    refused = Result(make_case("eig", {}), "unsupported", message="requires compiling PyTorch with MAGMA")
    assert not difference_from_prediction(refused, rocm("2.11.0"))
    assert "Observed backend error" in difference_from_prediction(refused, rocm("2.9.1"))


def test_view_and_command(cli):
    answer = rocmlab.why("batchnorm", torch=["2.8", "2.9"], **LAST)
    assert list(answer.frame.predicted_backend) == ["native", "miopen"]
    assert "Nothing was run" in answer.view().parts[0]
    done = cli("why", "batchnorm", "--torch", "2.8,2.9", "--layout", "channels_last", "--json")
    assert (done.returncode, json.loads(done.stdout)) == (0, answer.to_dict())
