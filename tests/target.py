"""The device and the Python that the tests run on: the CPU and this Python, unless a device run names others.

In a test's programs and faults, the word DEVICE stands for the device.
"""

import os
import re
import sys
import textwrap

import pytest

DEVICE_VARIABLE = "ROCMLAB_TEST_DEVICE"  # `python start.py test --device D --python P` sets these two
IS_DEVICE_RUN = bool(os.environ.get(DEVICE_VARIABLE))
PYTHON = (IS_DEVICE_RUN and os.environ.get("ROCMLAB_TEST_PYTHON")) or sys.executable


def device():
    """Not a constant: a device run settles which GPU `cuda` is only as it starts."""
    return os.environ.get(DEVICE_VARIABLE) or "cpu"


ON_GPU = device() != "cpu"
TYPE = "cuda" if ON_GPU else "cpu"
VENDOR_IS_ON = f"torch.backends.{'cudnn' if ON_GPU else 'mkldnn'}.enabled"  # cudnn is MIOpen's switch too

gpu_only = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU: python start.py test --device cuda")


def placed(source):
    return re.sub(r"\bDEVICE\b", repr(device()), textwrap.dedent(source))


def machine_of(pool):
    return pool.machines(device())[0]


def unsound(results):
    """Those that do not pass. On a GPU, a fault that is listed for it is the build's, and no false alarm."""
    found = [
        f"{result.case.label()} [{result.backend}]: {result.shown}: {result.message}"
        for result in results
        if result.verdict != "pass" and not (ON_GPU and result.known)
    ]
    print(*found, sep="\n")  # pytest would cut them short
    assert any(result.verdict == "pass" for result in results)
    return found
