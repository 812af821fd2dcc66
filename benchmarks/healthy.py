"""False alarms: seeded random cases over every operator. A serious finding must be a real fault of torch's.

python -m benchmarks.healthy [CASES [SEED [RUN_FILE]]]
"""

import random
import sys

from rocmlab.engine.plan import make_case, vary
from rocmlab.engine.pool import Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import sweep
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.groups import by_cause
from rocmlab.model.errors import LabError
from rocmlab.model.record import tally
from rocmlab.ops import operators
from rocmlab.studies import hunt_all
from rocmlab.views.case_command import command_for

# Not input that overflows or holds a NaN, and not a library that a build may lack.
LEFT_OUT = ("huge", "nan", "ck", "magma", "loop")


def random_size(draw, most):
    """Return a size that is as likely to be tiny, any number up to `most`, or a power of two."""
    return draw.choice(
        [draw.randint(1, 9), draw.randint(1, most), 2 ** draw.randint(0, most.bit_length() - 1)]
    )


def sizes_of(op, draw):
    """Return random values for the axes of an operator that are sizes."""

    def shape_up_to(*most):
        return tuple(random_size(draw, limit) for limit in most)

    def maybe(value):
        return draw.choice([None, value])

    image = shape_up_to(8, 48, *[16] * draw.randint(1, 2))
    if op == "attention":
        shape = (*shape_up_to(2, 6, 200), draw.choice([random_size(draw, 128), 8 * draw.randint(1, 16)]))
        return {
            "shape": shape,
            "kv_length": maybe(random_size(draw, 300)),
            "kv_heads": maybe(random_size(draw, 2)),
        }
    if op == "matmul":
        return {
            "shape": shape_up_to(200, 600, 200),
            "batch": maybe(random_size(draw, 4)),
            "lead": maybe(random_size(draw, 900)),
        }
    if op in ("layernorm", "rmsnorm"):
        return {"shape": shape_up_to(*[16] * draw.randint(1, 2), 2048)}
    if op == "groupnorm":
        return {"shape": image, "groups": maybe(random_size(draw, 8))}
    if op == "conv":
        geometry = {name: draw.randint(1, 3) for name in ("kernel", "stride", "groups")}
        return {
            "shape": image,
            "out_channels": random_size(draw, 32),
            "padding": draw.randint(0, 1),
            **geometry,
        }
    if op.startswith("eig"):
        return {"shape": (*shape_up_to(3), *shape_up_to(24) * 2)}
    return {"shape": image}


def random_cases(count, seed, samples):
    """Return `count` distinct cases. A third are ATen calls: `samples` of torch's own with new numbers."""
    draw, cases = random.Random(seed), {}
    named = [op for op in operators().values() if op.listed and op.name != "aten"]
    while len(cases) < count:
        op = named[len(cases) % len(named)]
        axes = {
            axis.name: draw.choice([value for value in axis.choices if value not in LEFT_OUT])
            for axis in op.axes
            if axis.choices and draw.random() < 0.6
        }
        try:
            if len(cases) < count // 3:
                cases[vary(draw.choice(samples), seed=draw.randrange(1 << 30))] = None
            else:
                cases[make_case(op.name, {**axes, **sizes_of(op.name, draw), "seed": len(cases)})] = None
        except LabError:
            continue
    return list(cases)


def main(count=10_000, seed=0, path=None):
    with Pool() as pool:
        options = CaseOptions(timing=False)
        samples = hunt_all.collect(pool, pool.machines()[0], {}, False, options).cases
        drawn = [case for case in samples if "uniform=" in case["arguments"]]
        chosen = random_cases(int(count), int(seed), drawn)
        run = sweep(chosen, local_runners(pool, chosen, None), options, Output(path, overwrite=bool(path)))
    print(f"{run.machine}: {tally(run.results)}")
    for group in by_cause(run):
        if group.is_serious:
            print(f"{group.title}: {group.results[0].message}\n  {command_for(group.results[0].case)[:400]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
