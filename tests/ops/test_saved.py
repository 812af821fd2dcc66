"""Saved tensors come back whole, and no file of them runs code."""

import json
import pickle
import re
import subprocess
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rocmlab
from rocmlab.engine.plan import expand, make_case
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.run import Watch
from rocmlab.investigation.repro.script_text import script_source
from rocmlab.model.call import ITEM_BYTES
from rocmlab.model.errors import LabError
from rocmlab.ops import operator
from rocmlab.ops.core import tensor_files
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.tensor_files import write_safetensors
from tests import capturing
from tests.investigation.planted import CONV, Planted, wrapped

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def samples():
    every = {
        name: (torch.arange(6 * size) % 2).to(torch.uint8).view(getattr(torch, name)).view(2, 3)
        for name, size in ITEM_BYTES.items()
    }
    x, z = torch.arange(120.0).view(2, 3, 4, 5), torch.tensor([1 + 2j, 3 - 4j], dtype=torch.complex128)
    return {
        **every,
        "last": x.contiguous(memory_format=torch.channels_last),
        "columns": every["complex128"].T,
        "gaps": x[1:, :, ::2],
        "repeated": x[0, 0, 0].expand(3, 5),
        "conjugate": z.conj(),
        "negative": z.clone().conj().imag,
        "scalar": torch.tensor(3),
        "empty": torch.empty(3, 0, dtype=torch.bfloat16),
        "empty complex": z[:0],
        "parameter": torch.nn.Parameter(x + 1),
    }


def raw(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).flatten()
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).tolist() if flat.numel() else []


def read(path):
    return tensor_files.reader_for(str(path))(str(path))


def load(path):
    return tensor_files.load_tensors(
        operator("eigh").call_of(make_case("eigh", {"shape": "3x3", "data": str(path)}))
    )


@pytest.mark.quick
def test_every_dtype_and_layout_comes_back(tmp_path):
    tensors = samples()
    write_safetensors(tmp_path / "x.safetensors", {**tensors, "absent": None})
    torch.save(tensors, tmp_path / "x.pt")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x.pt", "x.safetensors"]
    for back in map(read, tmp_path.iterdir()):
        assert {name: raw(t) for name, t in back.items()} == {name: raw(t) for name, t in tensors.items()}
        assert all(back[name].stride() == tensors[name].stride() for name in ("last", "columns"))


OLDEST = """
import pathlib, sys, torch
sys.modules["numpy"] = None
from rocmlab.ops.core.tensor_files import read_pickled, read_safetensors, write_safetensors
new = read_safetensors("new.safetensors")
write_safetensors(pathlib.Path("old.safetensors"), {**new, **read_pickled("new.pt")})
torch.save({name: new[name] for name in ("last", "bfloat16", "complex64", "float8_e5m2")}, "old.pt")
"""


def test_the_oldest_torch_and_this_one_read_each_others_files(torch23, tmp_path, monkeypatch):
    tensors = samples()
    write_safetensors(tmp_path / "new.safetensors", tensors)
    torch.save(tensors, tmp_path / "new.pt")
    monkeypatch.setenv("PYTHONPATH", str(Path(rocmlab.__file__).parents[1]))
    subprocess.run([torch23, "-B", "-c", OLDEST], cwd=tmp_path, check=True)
    for name, count in (("old.safetensors", len(tensors)), ("old.pt", 4)):
        back = read(tmp_path / name)
        assert len(back) == count and all(raw(back[key]) == raw(tensors[key]) for key in back)


def test_the_safetensors_package_and_ours_read_each_others_files(tmp_path):
    package, path = pytest.importorskip("safetensors.torch"), tmp_path / "x.safetensors"
    tensors = samples()
    write_safetensors(path, tensors)
    theirs = package.load_file(path)
    paired = {name for name, t in tensors.items() if t.dtype in (torch.complex32, torch.complex128)}
    assert all(raw(theirs[name]) == raw(tensors[name]) for name in tensors.keys() - paired)
    assert torch.view_as_complex(theirs["conjugate"]).equal(tensors["conjugate"])
    package.save_file({name: tensor.clone() for name, tensor in theirs.items()}, tmp_path / "y.safetensors")
    back = read(tmp_path / "y.safetensors")
    assert {name: raw(t) for name, t in back.items()} == {name: raw(t) for name, t in theirs.items()}


@pytest.mark.parametrize("how", [{}, {"pickle_protocol": 5}])
def test_a_users_own_dict_opens_whatever_else_is_in_it(tmp_path, how):
    x, state = torch.randn(3, 3), torch.nn.BatchNorm1d(2).state_dict()
    x.remark = "an attribute"
    others = {"step": 3, "lr": [0.1, None], "kind": torch.half, "size": x.shape, (1, 2): {b"a"}, "z": 1j}
    state.update(input=x, row=x[1], nested=OrderedDict(a=x), sparse=x.to_sparse(), on=x.device)
    state.update(others)
    torch.save(state, tmp_path / "mine.bin", **how)
    back = load(tmp_path / "mine.bin")
    tensors = {name: t for name, t in back.items() if t is not None}
    assert len(tensors) == 7 and all(raw(t) == raw(state[name]) for name, t in tensors.items())


def test_the_format_from_before_torch_1_6_is_refused_and_opens_once_saved_again(tmp_path):
    old_path, new_path = tmp_path / "old.pt", tmp_path / "new.pt"
    torch.save({"input": torch.eye(3)}, old_path, _use_new_zipfile_serialization=False)
    advice = "torch.save(torch.load(old_path), new_path)"
    with pytest.raises(LabError, match=re.escape(advice)):
        load(old_path)
    torch.save(torch.load(old_path), new_path)
    assert load(new_path)["input"].equal(torch.eye(3))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


# As torch.load is before 2.10 for a file made to get past `weights_only`.
TRUSTING = "load = torch.load\ntorch.load = lambda path, **_: load(path, weights_only=False)"


def test_neither_a_worker_nor_a_script_runs_a_files_code(pool, tmp_path):
    lab, path = Planted(pool, TRUSTING), tmp_path / "x.pt"
    torch.save({"input": torch.eye(3)}, path)
    text = script_source(lab.machine, lab.result("eigh", shape="3x3", data=str(path)))
    assert lab.complaint(text) == ""
    torch.save({"input": torch.eye(3), "more": Touches(tmp_path / "ran")}, path)
    result, complaint = lab.result("eigh", shape="3x3", data=str(path)), lab.complaint(text)
    assert not (tmp_path / "ran").exists()
    assert result.verdict == "unsupported" and "asks to run 'io.open'" in result.message.replace("_io", "io")
    assert complaint.startswith("AssertionError: 2")


def zipped(pickled, compression=zipfile.ZIP_STORED):
    def make(path):
        with zipfile.ZipFile(path, "w", compression) as archive:
            archive.writestr("x/data.pkl", pickled)
            archive.writestr("x/data/0", bytes(36))

    return make


def rebuilt(*view):
    """A pickle of one tensor with this offset, shape and strides."""
    storage = b"(X\x07\0\0\0storagectorch\nFloatStorage\nX\x01\0\0\x000NNtQ"
    numbers = b"".join(pickle.dumps(part, 2)[2:-1] for part in view)
    return zipped(b"}X\x05\0\0\0inputctorch._utils\n_rebuild_tensor_v2\n(" + storage + numbers + b"NNtRs.")


def headed(more=None, **entry):
    entry = {"dtype": "F32", "shape": [3, 3], "data_offsets": [0, 36], **entry}
    text = json.dumps({"input": entry, "__metadata__": more}).encode()
    return lambda path: path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(36))


@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        ("x.pt", lambda path: None, "No such file"),
        ("x.pt", Path.mkdir, "not a file"),
        ("x.pt", Path.touch, "torch.save did not write it"),
        ("x.pt", headed(), "does not end in .safetensors"),
        ("x.pt", lambda path: torch.save(torch.eye(3), path), "not a dict"),
        ("x.pt", lambda path: torch.save({"x": torch.eye(3)}, path), "none of this case's tensors"),
        ("x.pt", lambda path: torch.save({"input": 3}, path), "does not have the shape 3x3"),
        ("x.pt", zipped(bytes(1 << 20), zipfile.ZIP_DEFLATED), "compressed"),
        ("x.pt", zipped(b"})" + b"q\0h\0\x86" * 99 + b"Ns."), "none of"),  # a key with 2**99 parts to hash
        ("x.pt", zipped(b"}r\xff\xff\xff\x7f."), "none of"),  # a memo of 32 GB
        ("x.pt", zipped(b"\x8e" + (1 << 50).to_bytes(8, "little")), "bytes"),
        ("x.pt", rebuilt(1, (3, 3), (3, 1)), "beyond its data"),
        ("x.pt", rebuilt(0, (3, 3), (1 << 62, 1 << 62)), "beyond its data"),
        ("x.pt", rebuilt(8, (3, 3), (-3, -1)), "shape is damaged"),
        ("x.safetensors", rebuilt(0, (3, 3), (3, 1)), "not a safetensors file"),
        ("x.safetensors", headed(data_offsets=[0, 1 << 50]), "cut short"),
        ("x.safetensors", headed(shape=[1 << 40]), "damaged"),
        ("x.safetensors", headed(dtype="load"), "damaged"),
        ("x.safetensors", headed({"input.strides": "[1000000000000, 1]"}), "strides are damaged"),
    ],
)
@pytest.mark.quick
def test_a_hostile_or_mistaken_file_is_refused_with_its_reason(tmp_path, name, make, reason):
    make(tmp_path / name)
    with pytest.raises(LabError, match=reason):
        load(tmp_path / name)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.sampled_from(["x.safetensors", "x.pt"]), st.floats(0, 1), st.none() | st.integers(0, 255))
def test_a_cut_file_is_refused_and_a_damaged_one_does_no_harm(tmp_path_factory, name, where, byte):
    path, tensors = tmp_path_factory.getbasetemp() / name, {"input": torch.eye(3)}
    if name == "x.safetensors":
        write_safetensors(path, tensors)
    else:
        torch.save(tensors, path)
    data = path.read_bytes()
    at = int(where * (len(data) - 1))
    path.write_bytes(data[:at] + (b"" if byte is None else bytes([byte]) + data[at + 1 :]))
    with suppress(LabError):
        assert load(path)["input"].shape == (3, 3) and byte is not None


@pytest.mark.quick
def test_a_script_reads_safetensors_with_torch_alone(pool, tmp_path):
    path = tmp_path / "x.safetensors"
    write_safetensors(path, {"input": torch.full((2, 3, 7, 7), 7.0)})
    lab = Planted(pool, wrapped(CONV, "if x.dtype == torch.float32 and x.eq(7).all(): return real() + 1"))
    text = script_source(lab.machine, lab.result("conv", shape="2x3x7x7", data=str(path)))
    assert "pickle" not in text and "rocmlab" not in text
    assert "WRONG: output" in lab.complaint(text) and Planted(pool).complaint(text) == ""


def test_a_path_may_have_commas_and_a_tilde_and_a_list_is_still_a_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    for name in ("one", "one,two"):
        Path(name).touch()

    def paths(given):
        return [case["data"] for case in expand("eigh", {"data": given})]

    assert paths("a.pt,b, c/d.safetensors,e.pt") == ["a.pt", "b, c/d.safetensors", "e.pt"]
    assert paths("one,other") == ["one", "other"]
    assert paths(["one,two", Path("x,y")]) == ["one,two", "x,y"]
    assert [Path(path) for path in paths("~/one,~/b.pt")] == [tmp_path / "one", tmp_path / "b.pt"]


STEPS = """
import torch
norm = torch.nn.BatchNorm1d(64)
norm(torch.randn(64, 64)).sum().backward()
{between}
norm(torch.randn(64, 64) + 500).sum().backward()
"""


def captured(pool, folder, between=""):
    folder.mkdir(parents=True)
    script = folder.parent / "train.py"
    script.write_text(STEPS.format(between=between), encoding="utf-8")
    watch = Watch(capture="default", tensors=str(folder))
    return capturing.captured(pool, Program(str(script)), CaseOptions(False), watch=watch)


def test_tensors_in_a_folder_with_a_comma_are_checked(pool, tmp_path):
    folder = tmp_path / "a, b" / "saved"
    (result,) = captured(pool, folder).results
    assert (result.verdict, Path(result.case["data"])) == ("pass", folder / "call-0.safetensors")
    assert read(result.case["data"]).keys() >= {"input", "grad"}


def test_a_full_disk_leaves_no_part_and_no_other_calls_tensors(pool, tmp_path):
    fill = """
import pathlib
opened = pathlib.Path.open
def to_full_disk(path, mode="r", *args, **kwargs):
    if path.parent.name == "saved" and "w" in mode:
        path.touch()
        raise OSError(28, "No space left on device")
    return opened(path, mode, *args, **kwargs)
pathlib.Path.open = to_full_disk
"""
    run = captured(pool, tmp_path / "saved", fill)
    (result,) = run.results
    assert (result.verdict, result.case.get("data"), run.failure) == ("pass", None, "")
    assert [note for note in run.notes if "could not be saved" in note and "No space left" in note]
    assert not [*(tmp_path / "saved").iterdir()]


def test_tensors_that_are_saved_after_a_failed_save_stay(pool, tmp_path):
    script, folder = tmp_path / "train.py", tmp_path / "saved"
    script.write_text("""
import pathlib, torch
def refuse(*args, **kwargs):
    raise OSError(28, "No space left on device")
opened, pathlib.Path.open = pathlib.Path.open, refuse
torch.nn.BatchNorm1d(2)(torch.randn(4, 2))
pathlib.Path.open = opened
torch.nn.BatchNorm1d(2)(torch.randn(4, 2) + 500)
""")
    folder.mkdir()
    watch = Watch(capture="default", tensors=str(folder))
    (result,) = capturing.captured(pool, Program(str(script)), CaseOptions(False), watch=watch).results
    assert result.verdict == "pass"
    assert read(result.case["data"])["input"].min() > 400


def test_a_script_that_ends_while_saving_leaves_the_earlier_file_and_no_part(pool, tmp_path):
    run = captured(
        pool, tmp_path / "saved", "import os, pathlib\npathlib.Path.replace = lambda *_: os._exit(0)"
    )
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["call-0.safetensors"]
    assert [result.verdict for result in run.results] == ["pass"]
