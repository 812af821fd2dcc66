"""Triton for the tests: the GPU's own, or on the CPU the interpreter of the one in $ROCMLAB_TEST_TRITON."""

import os

import pytest

from tests import target

FOLDER = "" if target.ON_GPU else os.environ.get("ROCMLAB_TEST_TRITON", "")
VARIABLES = {"TRITON_INTERPRET": "1", "PYTHONPATH": FOLDER} if FOLDER else {}
MARKS = [
    pytest.mark.on_device,
    pytest.mark.needs("triton")
    if target.ON_GPU
    else pytest.mark.skipif(not FOLDER, reason="ROCMLAB_TEST_TRITON names no folder with Triton in it"),
]
# With 4 warps, Triton now compiles every `tl.exp` as `tl.exp2`.
MISCOMPILER = """
import os
os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["TRITON_TEST_FOLDER"], "triton-cache")
import triton
from triton.runtime import interpreter

if os.environ.get("TRITON_INTERPRET"):
    builder, execute = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    functions = builder.create_exp, builder.create_exp2

    def execute_wrongly(self, *args, **kwargs):
        builder.create_exp = functions[kwargs.get("num_warps", 4) == 4]
        return execute(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = execute_wrongly
else:
    builder = triton._C.libtriton.ir.builder
    exp = builder.create_exp
    builder.create_exp = lambda self, x: self.create_exp2(x) if self.options.num_warps == 4 else exp(self, x)
"""
