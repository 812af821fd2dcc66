import pytest

from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.diagnosis.out_of_memory import FailedAllocation, read_allocation
from tests.diagnosis.known_logs import out_of_memory
from tests.diagnosis.log_forms import TEXT_FORMS

pytestmark = pytest.mark.quick
MIB, GIB = 2**20, 2**30
START = "HIP out of memory. Tried to allocate "


@pytest.mark.parametrize("form", ["crlf", "one-line", "hard-wrapped"])
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            out_of_memory("512.00 KiB", "8.00 GiB", "0 bytes", "7.50 GiB", "20.00 MiB"),
            FailedAllocation(MIB / 2, 8 * GIB, 0, 7.5 * GIB, 20 * MIB),
        ),
        (
            f"{START}2.00 GiB. GPU 1 has a total capacty of 8.00 GiB of which 5.00 GiB is free. Process 7 has"
            " 3.00 GiB memory in use. 4.00 GiB allowed; Of the allocated memory 2.50 GiB is allocated by"
            " PyTorch, with 2.00 MiB allocated in private pools, and 1.00 MiB is reserved by PyTorch",
            FailedAllocation(2 * GIB, 8 * GIB, 5 * GIB, 2.5 * GIB, MIB, 4 * GIB),
        ),
        (
            f"{START}1.00 GiB (GPU 0; 8.00 GiB total capacity; 6.00 GiB already allocated; 4.00 MiB free;"
            " 7.00 GiB reserved in total by PyTorch)",
            FailedAllocation(GIB, 8 * GIB, 4 * MIB, 6 * GIB, GIB),
        ),
        (
            f"{START}1.00 GiB (GPU 0; 8.00 GiB total capacity; 6.00 GiB already allocated; 17179869183.99 GiB"
            " free; 3.00 MiB cached)",
            FailedAllocation(GIB, 8 * GIB, None, 6 * GIB, 3 * MIB),
        ),
        (
            "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated : 7.00"
            " GiB\nRequested               : 2.00 GiB\nDevice limit            : 8.00 GiB\nFree (according to"
            " CUDA): 0 bytes\nPyTorch limit (set by user-supplied memory fraction)\n     : 8.00 GiB",
            FailedAllocation(2 * GIB, 8 * GIB, 0, 7 * GIB, None, 8 * GIB),
        ),
        (f"{START}more than 1EB memory.", FailedAllocation(2**60)),
        (
            f"{START}20.00 MiB. GPU \n" + out_of_memory("1.00 GiB", "8.00 GiB", "0 bytes"),
            FailedAllocation(20 * MIB),
        ),
        ("HIP error: out of memory", None),
    ],
    ids=["new", "capped", "old", "oldest", "async", "absurd", "cut-short", "no-numbers"],
)
def test_every_wording_is_read(message, expected, form):
    assert read_allocation(TEXT_FORMS[form](message)) == expected


@pytest.mark.parametrize(
    ("asked", "free", "used", "idle", "shortage", "words", "confidence"),
    [
        ("1.00 GiB", "0.20 GiB", "15.00 GiB", "0.10 GiB", "full", "204.8 MiB of 16 GiB free", ["high"]),
        ("90.00 MiB", "0.50 GiB", "14.00 GiB", "0.10 GiB", "full", "512 MiB of 16 GiB free", ["high"]),
        ("2.00 GiB", "0 bytes", "8.00 GiB", "7.00 GiB", "fragmented", "7 GiB more", ["high"]),
        ("1.00 GiB", "0 bytes", "4.00 GiB", "0 bytes", "taken", "hold 12 GiB", ["high"]),
        ("12.00 GiB", "9.00 GiB", "6.00 GiB", "0 bytes", "large", "over half", ["medium"]),
        ("70.00 GiB", "9.00 GiB", "6.00 GiB", "0 bytes", "oversized", "larger than all 16 GiB", []),
        ("26.00 MiB", "13.00 GiB", "2.00 GiB", "0 bytes", "spare", "not full", []),
    ],
)
def test_the_numbers_decide_whether_the_card_is_full(asked, free, used, idle, shortage, words, confidence):
    message = out_of_memory(asked, "16.00 GiB", free, used, idle)
    allocation = read_allocation(message)
    assert allocation.shortage == shortage
    assert words in allocation.meaning
    assert [finding.confidence for finding in diagnose_log(message).findings] == confidence


def test_a_limit_that_the_program_set_is_no_fault_of_the_driver():
    assert FailedAllocation(GIB, 16 * GIB, 11 * GIB, 4 * GIB, 0, allowed=4 * GIB).shortage == "capped"


def test_a_request_that_no_gpu_could_grant_needs_no_total():
    assert read_allocation(f"{START}more than 1EB memory.").shortage == "oversized"
