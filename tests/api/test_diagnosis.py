import io

import pytest

import rocmlab
from rocmlab.diagnosis.examples import examples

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


def test_text_that_ends_like_a_file_name_is_text():
    assert rocmlab.diagnose(f"{LOG}, see make.log").findings


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"source": "missing.log"}, "cannot read missing.log"),
        ({"source": 3}, "not int"),
        ({"source": LOG, "shell": "fish"}, "unknown shell"),
        ({"source": LOG, "example": "batchnorm"}, "not both"),
        ({"example": "nope"}, "unknown example"),
    ],
)
def test_bad_arguments(arguments, reason):
    with pytest.raises(rocmlab.LabError, match=reason):
        rocmlab.diagnose(**arguments)


def test_the_examples_say_what_they_are():
    found = {name: rocmlab.diagnose(example=name) for name in examples()}
    assert all("written example" in str(diagnosis) for diagnosis in found.values())
    assert found["batchnorm"].findings[0].id == "miopen-missing-std-headers-windows"
    assert [name for name, diagnosis in found.items() if not diagnosis.view().finding] == ["shape-mismatch"]


def test_an_unused_box_passes_the_gate():
    box = rocmlab.diagnose()
    rocmlab.gate(box, fail=True)
    with pytest.raises(rocmlab.LabError, match="no kernels"):
        rocmlab.gate(box, rocmlab.diagnose(LOG), fail=True)
