import io

import pytest

import rocmlab
from rocmlab.diagnosis.sources import example_logs

pytestmark = pytest.mark.quick

LOG = "RuntimeError: HIP error: invalid device function"


def test_every_kind_of_source(tmp_path):
    path = tmp_path / "my run.log"
    path.write_text(LOG, encoding="utf-16")
    with path.open(encoding="utf-8") as opened:
        for source in (
            LOG,
            LOG.encode(),
            path,
            str(path),
            opened,
            io.StringIO(LOG),
            io.BytesIO(LOG.encode()),
        ):
            assert rocmlab.diagnose(source).findings[0].id == "gfx-not-in-wheel"
    assert rocmlab.diagnose(str(path)).source == str(path)


def test_a_name_may_come_in_quotes(tmp_path):
    (tmp_path / "a run").write_text(LOG, encoding="utf-8")
    assert rocmlab.diagnose(f'"{tmp_path / "a run"}"\n').findings


@pytest.mark.parametrize(
    "text",
    [
        f"{LOG}, see make.log",
        "miopenStatusUnknownError",
        "torch.cuda.OutOfMemoryError",
        "Segmentation fault (core dumped)",
        "HIP I/O error",
        "loss=0.5",
        "./bin/MIOpenDriver conv -n 1",
        "rocblas-bench -f gemm --yaml cases.txt",
        "GemmTunableOp_float_NT,nt_3_4_5,Default,1.2e5",
        "Failed to write logs/train.log",
        "Cannot read /opt/rocm/lib/rocblas/library/TensileLibrary.dat",
        "/usr/bin/ld: cannot find -lamdhip64",
        "/dev/kfd not found",
        r"C:\rocm\bin\amdhip64.dll is missing",
        r"Error loading C:\torch\lib\c10.dll",
        "cannot open include file thrust/complex.h",
    ],
)
def test_a_message_is_text(text):
    assert rocmlab.diagnose(text).source == ""


@pytest.mark.parametrize(
    "name",
    [
        "logs/train.log.1",
        "train.log.1",
        "TRAIN.LOG",
        "train.o48213",
        "logs/stderr",
        "~/no-logs/2026-01-02T03:04:05",
        "my old runs/run 3/the first output.txt",
        "New Text Document (2).txt",
        r"C:\Users\Ann Lee\Desktop\link to the log.txt",
        r'"D:\Comfy UI\last run"',
        r"\\nas\logs\stderr",
        r".\out",
    ],
)
def test_a_missing_file_is_not_a_healthy_log(name):
    with pytest.raises(rocmlab.LabError, match="No such file"):
        rocmlab.diagnose(name)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"source": "missing.log"}, "cannot read missing.log"),
        ({"source": 3}, "not int"),
        ({"source": LOG, "shell": "fish"}, "unknown shell"),
        ({"shell": "fish"}, "unknown shell"),
        ({"source": LOG, "example": "batchnorm"}, "not both"),
        ({"example": "nope"}, "unknown example"),
    ],
)
def test_bad_arguments(arguments, reason):
    with pytest.raises(rocmlab.LabError, match=reason):
        rocmlab.diagnose(**arguments)


def test_the_examples_say_what_they_are():
    diagnoses = {name: rocmlab.diagnose(example=name) for name in example_logs()}
    assert all("written example" in str(diagnosis) for diagnosis in diagnoses.values())
    assert diagnoses["batchnorm"].findings[0].id == "miopen-missing-std-headers-windows"
    causeless = {
        name: diagnosis.symptom and diagnosis.symptom.id
        for name, diagnosis in diagnoses.items()
        if not diagnosis.view().finding
    }
    assert causeless == {"memory-fault": "gpu-memory-fault", "shape-mismatch": None}


def test_an_unused_box_passes_the_gate():
    box = rocmlab.diagnose()
    rocmlab.gate(box, fail=True)
    with pytest.raises(rocmlab.LabError, match="no kernels"):
        rocmlab.gate(box, rocmlab.diagnose(LOG), fail=True)
