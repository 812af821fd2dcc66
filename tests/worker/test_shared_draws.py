"""Runs that are compared draw the same random numbers, whatever their dtype and their build of torch."""

import json
import subprocess
from pathlib import Path

import pytest

import rocmlab
from tests import target

DRAWS = """
import json, sys, torch
sys.path.insert(0, sys.argv[1])
from rocmlab.ops.aten.traits import Traits
from rocmlab.worker.layers.draws import SharedDraws

def draw(op, *args, **kwargs):
    traits = Traits(op)
    run = lambda traits, args, kwargs: traits.run(*args, **kwargs)
    return SharedDraws().draw(run, traits, traits.by_name(args, kwargs))

aten, ones = torch.ops.aten, torch.ones(4000, dtype=getattr(torch, sys.argv[2]))
torch.manual_seed(1)
mask = ones.clone()
assert draw(aten.bernoulli_.float, mask, 0.25) is mask
drawn = {
    "bernoulli": mask,
    "dropout": draw(aten.native_dropout.default, ones, 0.5, True)[0],
    "exponential": draw(aten.exponential_.default, ones.clone(), 2.0),
    "normal": draw(aten.randn.default, [4000], dtype=ones.dtype),
    "sample": draw(aten.multinomial.default, torch.stack([ones, 3 * ones], 1), 1).flatten(),
}
assert [t.dtype for t in drawn.values()] == [*[ones.dtype] * 4, torch.int64]
print(json.dumps({name: t.tolist() for name, t in drawn.items()}))
"""
MEANS = {"bernoulli": 0.25, "dropout": 1, "exponential": 0.5, "normal": 0, "sample": 0.75}


def test_an_old_build_in_bfloat16_draws_what_a_new_one_does_in_float32(torch23):
    folder = str(Path(rocmlab.__file__).parents[1])
    narrow, wide = (
        json.loads(subprocess.check_output([python, "-B", "-c", DRAWS, folder, dtype]))
        for python, dtype in ((torch23, "bfloat16"), (target.PYTHON, "float32"))
    )
    for name, mean in MEANS.items():
        assert narrow[name] == pytest.approx(wide[name], rel=2**-8, abs=1e-5), name
        assert sum(wide[name]) / 4000 == pytest.approx(mean, abs=0.04), name
