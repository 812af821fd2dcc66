import math

import pytest

from rocmlab.engine.plan import make_case
from rocmlab.engine.stop import Stop
from rocmlab.investigation.repro.reducer import reduce, reduce_list
from rocmlab.investigation.repro.reproduce import same_failure
from rocmlab.investigation.repro.shrink import MARGIN, shrink
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.views.shrink import shrink_document, shrink_headline
from tests.investigation.planted import BATCH_NORM, LEAK, Planted, after_leak, wrapped


@pytest.mark.quick
def test_the_reducer_keeps_only_what_the_predicate_needs():
    axes = {"shape": (20, 100, 35, 45), "dtype": "float16", "layout": "channels_last", "seed": 7}
    case = make_case("batchnorm", axes, {"A": "1", "B": "1"})
    small = reduce(case, lambda c: c["shape"][1] >= 37 and c["dtype"] == "float16" and "B" in c.env)
    assert (small["shape"], small["layout"], small["seed"]) == ((1, 37, 2), "contiguous", 0)
    assert small.env == {"B": "1"} and not small["backward"]


def test_the_reducer_moves_tied_sizes_together():
    conv = make_case("conv", {"shape": "8x64x9x9", "groups": 64, "out_channels": 64, "kernel": "3x5"})
    small = reduce(conv, lambda c: c["groups"] == c["shape"][1] > 1 and c["kernel"][-1] == 5)
    assert (small["shape"], small["groups"], small["kernel"]) == ((1, 2, 5), 2, (5,))
    assert reduce(make_case("eig", {}), lambda c: c["shape"][-1] > 4)["shape"] == (5, 5)


def test_the_reducer_keeps_an_alignment():
    case = make_case("batchnorm", {"shape": (2, 1024)})
    assert reduce(case, lambda c: c["shape"][1] % 64 == 0)["shape"] == (2, 64)


@pytest.mark.quick
def test_a_list_is_reduced_to_the_items_needed():
    assert reduce_list(range(100), lambda items: {13, 77} <= set(items)) == (13, 77)


@pytest.mark.parametrize(
    ("verdict", "first", "second", "same"),
    [
        ("error", "RuntimeError: bad size [4, 8] at 0x7f", "RuntimeError: bad size [2] at 0x1a", True),
        ("error", "RuntimeError: bad size", "ValueError: too few values", False),
        ("crash", "the process died of SIGSEGV", "the process died of SIGABRT", False),
        ("crash", "the process died of 0xC0000005", "the process died of 0xC0000409", False),
    ],
)
def test_what_counts_as_the_same_failure(verdict, first, second, same):
    result, other = (Result(make_case("eig", {}), verdict, message=message) for message in (first, second))
    assert same_failure(result, other, Machine()) == same


@pytest.mark.quick
def test_it_does_not_slip_to_another_failure(pool):
    fault = """
    if x.shape[-1] > 5: raise RuntimeError(f"too wide: {x.shape}")
    if x.shape[-1] > 2: raise RuntimeError("another fault")
    """
    lab = Planted(pool, wrapped("torch.linalg.eigh", fault))
    shrunk = shrink(lab, lab.machine, lab.result("eigh", dtype="complex64"))
    smallest, nearest = shrunk.record.results
    assert (smallest.case["shape"], smallest.case["dtype"]) == ((6, 6), "float32")
    assert nearest.verdict == "pass" and nearest.case["shape"][-1] <= 2
    assert "4x16x16 -> 6x6" in shrink_document(shrunk).text() and shrink_document(shrunk).view().finding


def test_a_wrong_case_keeps_a_margin(pool):
    lab = Planted(pool, wrapped(BATCH_NORM, "return real() + 1e-7 * x.numel()"))
    shrunk = shrink(lab, lab.machine, lab.result("batchnorm", shape=(64, 16), backward=False))
    assert shrunk.smallest.ratio >= MARGIN and math.prod(shrunk.smallest.case["shape"]) < 200
    assert any(step.verdict == "wrong" and step.ratio < MARGIN for step in shrunk.steps)


def test_only_the_earlier_case_that_matters_is_kept(pool):
    lab = Planted(pool, LEAK)
    shrunk = shrink(lab, lab.machine, after_leak(lab))
    (earlier,) = shrunk.smallest.depends_on
    assert earlier["transposed"] and earlier["shape"] == (1, 1, 1, 1)
    assert shrunk.nearest.case == shrunk.smallest.case and "no earlier case" in shrink_document(shrunk).text()


def test_an_intermittent_failure_has_its_rate(pool, tmp_path):
    every_other = f"""
    with open({str(tmp_path / "calls")!r}, "a") as calls:
        calls.write(".")
        if calls.tell() % 2: os.abort()
    """
    lab = Planted(pool, wrapped("torch.linalg.eigh", every_other))
    shrunk = shrink(lab, lab.machine, lab.result("eigh", shape="2x2"))
    assert shrunk.smallest.case["shape"] == (1, 1) and shrunk.rate.intermittent
    assert f"intermittent: {shrunk.rate}" in shrunk.notes[0]


def test_without_time_or_after_a_stop_the_original_stays(pool):
    lab, stop = Planted(pool, wrapped("torch.linalg.eigh", "os.abort()")), Stop()
    result = lab.result("eigh")
    shrunk = shrink(lab, lab.machine, result, seconds=1e-9)
    assert shrunk.smallest.case == result.case and "ran out" in shrunk.notes[0]
    stop.request()
    assert not shrink(lab, lab.machine, result, stop=stop).reproduced
    assert "does not happen" in shrink_headline(shrink(pool, lab.machine, result))
    with pytest.raises(LabError, match="seconds must be a positive number"):
        shrink(lab, lab.machine, result, seconds=math.nan)
