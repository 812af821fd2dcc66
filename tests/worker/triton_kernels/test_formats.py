"""The interpreter's floating formats against torch's own."""

import subprocess
import sys

COMPARE = """
import numpy, torch
from rocmlab.worker.triton_kernels.interpreter.formats import FORMATS, decode, encode
from rocmlab.worker.triton_kernels.packing import TORCH_DTYPES

for name, form in FORMATS.items():
    if form.size > 2:
        continue
    dtype, bits = getattr(torch, TORCH_DTYPES[name]), getattr(torch, f"int{8 * form.size}")
    every = torch.arange(256**form.size).to(bits)
    numbers = every.view(dtype).double()
    numpy.testing.assert_array_equal(decode(every.numpy(), name), numbers.numpy(), name)
    steps = numbers[numbers.isfinite()].unique()
    near = torch.cat([steps[:-1].lerp(steps[1:], share) for share in (0, 0.25, 0.5, 0.75)])
    numpy.testing.assert_array_equal(encode(near.numpy(), name), near.to(dtype).view(bits).numpy(), name)
    print(name)
"""


def test_every_number_is_read_and_every_tie_is_rounded_as_torch_does():
    done = subprocess.run([sys.executable, "-c", COMPARE], capture_output=True, text=True)
    assert done.stdout.split() == ["fp16", "bf16", "fp8e4nv", "fp8e5", "fp8e4b8", "fp8e5b16"], done.stderr
