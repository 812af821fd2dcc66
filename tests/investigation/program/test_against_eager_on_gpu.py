"""Compiled functions against eager on a GPU, where a mode can make a graph of them."""

import pytest

import rocmlab
from rocmlab.model.function_times import function_times
from tests.target import gpu_only

pytestmark = [pytest.mark.on_device, gpu_only]


def test_a_training_step_is_judged_and_timed_on_a_gpu_also_as_a_graph(write, pool):
    source = """
    import torch
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, dropout=0).to("cuda", torch.bfloat16)
    torch.compile(layer)(torch.randn(16, 4, 64).to("cuda", torch.bfloat16)).float().sin().sum().backward()
    """
    switches = "compile_mode=default,reduce-overhead"
    run = rocmlab.run(write(source), against_eager=True, switches=switches, python=pool.python)
    for result in run.results:
        (times,) = function_times(result).values()
        assert (result.verdict, times.backward, bool(times.speedup)) == ("pass", 1, True), (
            run.document().text()
        )
