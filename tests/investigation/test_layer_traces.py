"""Comparing layer traces, and their files, on traces that are made up: no program runs."""

import gzip
import json
import random

import pytest

import rocmlab
from rocmlab.engine import trace_file
from rocmlab.investigation.analysis.layer_comparison import ELSEWHERE, FLOAT32, compare_layers
from rocmlab.model.call import Site
from rocmlab.model.layer_trace import DRAW, GIVEN, PLAIN, STEEP, SUMS, LayerTrace, TracedTensor, TraceStep

pytestmark = pytest.mark.quick
SCRIPT = "/home/carol/secret-project/train.py:7"


def chain(*calls, size=4096, dtype="bfloat16"):
    """A trace in which each call reads the one before. A call is its layer, name, role and its error."""
    tensors, turns = [], {}
    for layer, name, role, error in calls:
        step = TraceStep(name, role, Site(SCRIPT, SCRIPT, layer, "Block", "Model"))
        turns[step] = turns.get(step, 0) + 1
        signs = random.Random(f"{layer} {turns[step]}")
        fingerprint = tuple(signs.choice((-1, 1)) * (1 - error) for _ in range(SUMS))
        sources = (len(tensors) - 1,) if tensors else ()
        tensors.append(TracedTensor(step, turns[step], dtype, size, sources, fingerprint))
    return LayerTrace(tensors, frozenset({len(tensors) - 1}), "A GPU (gfx1100), torch 2.9.1, Linux")


def model(*errors, middle=PLAIN, **options):
    roles = (GIVEN, PLAIN, middle, PLAIN, PLAIN, PLAIN)
    errors = (0, *errors, *errors[-1:] * 5)
    return chain(*((f"layer{n}", "mul", role, errors[n]) for n, role in enumerate(roles)), **options)


@pytest.mark.parametrize(
    ("errors", "middle", "kind", "why", "is_fault"),
    [
        ((0.004, 0.5), PLAIN, FLOAT32, "unexplained", True),
        ((0.004, 0.5, 0.01), PLAIN, FLOAT32, "unexplained", False),  # it reaches no result
        ((0.004, 0.5, 0.01), PLAIN, ELSEWHERE, "unexplained", True),
        ((0.004, 0.5, 0.03, 0.08), PLAIN, FLOAT32, "unexplained", True),  # it fades, and grows again
        ((0.02, 0.8), PLAIN, FLOAT32, "drift", False),  # as in guidance, a difference of two models' outputs
        ((0.04, 0.5), PLAIN, FLOAT32, "drift", False),
        ((0.004, 0.5), STEEP, FLOAT32, "drift", False),
        ((0.004, 0.2), STEEP, ELSEWHERE, "drift", False),
        ((0.004, 0.5), STEEP, ELSEWHERE, "unexplained", True),
        ((0, 0.9), DRAW, ELSEWHERE, "drawn", False),
    ],
)
def test_only_a_call_that_adds_more_than_its_kind_explains_is_a_fault(errors, middle, kind, why, is_fault):
    comparison = compare_layers(model(*errors, middle=middle), model(0, middle=middle), kind, "the other")
    (parting,) = comparison.partings
    assert (parting.tensor.step.site.module, parting.why, bool(comparison.fault)) == ("layer2", why, is_fault)
    assert (parting.fed, parting.difference) == pytest.approx(errors[:2])


def test_a_function_that_another_device_takes_apart_is_compared_by_its_result():
    def with_middle(*calls, error=0):
        before = [(f"before{n}", "mul", PLAIN, 0) for n in range(3)]
        return chain(*before, *calls, *((f"after{n}", "mul", PLAIN, error) for n in range(3)))

    fused = with_middle(("mixer", "fused", PLAIN, 0.6), error=0.6)
    apart = with_middle(*(("mixer", name, PLAIN, 0) for name in ("scale", "weigh", "gather")))
    comparison = compare_layers(fused, apart, ELSEWHERE, "the other")
    assert (comparison.fault.tensor.step.name, comparison.fault.followers) == ("fused", 4)


@pytest.fixture
def saved(tmp_path):
    def save(trace, name="layers.json.gz", change=lambda data: data):
        (path := tmp_path / name).write_bytes(change(trace_file.content(trace)))
        return path

    return save


def test_a_file_has_no_path_and_no_small_tensor(saved):
    stored = json.loads(gzip.decompress(saved(model(0, size=100)).read_bytes()))
    assert {step[2] for step in stored["steps"]} == {"line 7", ""}
    assert not any(isinstance(tensor[5], str) for tensor in stored["tensors"])


def test_a_long_run_keeps_each_layers_first_passes_and_its_last_layer(saved):
    steps = [(f"unet{n}", "mul", PLAIN, 0) for n in range(100)] * 300
    ours, theirs = (chain(*steps, ("vae", "mul", PLAIN, error)) for error in (0, 0.5))
    path = saved(ours)
    assert path.stat().st_size < 1e6
    found = rocmlab.compare(path, saved(theirs, "theirs.gz"))
    assert "in the layer vae" in found.headline and "first passes" in repr(found)
    assert found.frame.query("apart != ''")["layer"].tolist() == ["vae"]


@pytest.mark.parametrize(
    "change",
    [
        gzip.decompress,
        lambda data: json.dumps(dict(reversed(json.loads(gzip.decompress(data)).items()))).encode(),
        lambda data: json.dumps(json.loads(gzip.decompress(data)), indent=2).encode("utf-16"),
        lambda data: b"\xef\xbb\xbf" + gzip.decompress(data) + b"\r\n",
    ],
)
def test_a_file_that_was_unpacked_or_saved_anew_reads_the_same(saved, change):
    path = saved(model(0.01, 0.5), "from bob (1).json", change)
    assert trace_file.read_trace(path) == trace_file.read_trace(saved(model(0.01, 0.5)))
    assert rocmlab.compare(path, path).overall_status.state == "pass"


def edited(old, new):
    return lambda data: gzip.decompress(data).replace(old, new, 1)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda data: data[:-20], "damaged or cut short"),
        (lambda data: b"", "no layer trace"),
        (edited(b'"version":1', b'"version":2'), "has version 2 of the format"),
        (edited(b",[0],", b",[5],"), "tensor 1 names a step or a source"),
        (edited(b'"plain"', b"7"), "damaged at steps.1.1"),
        (edited(b'[],"', b'[],"!'), "is damaged"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, change, complaint):
    with pytest.raises(rocmlab.LabError, match=complaint):
        rocmlab.compare(saved(model(0), "good.gz"), saved(model(0), change=change))


def test_one_trace_alone_points_to_the_investigation(saved):
    with pytest.raises(rocmlab.LabError, match="as --against"):
        rocmlab.compare(saved(model(0)))


def test_the_form_asks_for_the_comparison_and_keeps_to_one_question():
    form = rocmlab.investigation_form("train.py", slow=True, against=["a.gz", "b.gz"])
    assert form._inputs["wrong"].description == "It runs, but the result is wrong"
    form._inputs["wrong"].value = True
    asked = form._typed_request()
    assert (asked.wrong, asked.slow, asked.against) == (True, False, ["a.gz", "b.gz"])
    form._inputs["against"].value = '"C:\\from bob\\layers.json.gz"'
    assert form._typed_request().against == "C:\\from bob\\layers.json.gz"
