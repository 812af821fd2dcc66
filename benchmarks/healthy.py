"""False alarms: seeded random cases over every operator. A serious finding must be a real fault of torch's.

python -m benchmarks.healthy [CASES [SEED [RUN_FILE]]]
"""

import random
import sys

from rocmlab.engine.plan import make_case, vary
from rocmlab.engine.pool import Options, Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import sweep
from rocmlab.investigation.analysis.groups import by_cause
from rocmlab.model.errors import LabError
from rocmlab.model.record import tally
from rocmlab.ops import operators
from rocmlab.studies import everything
from rocmlab.views.case_command import command

# Not input that overflows or holds a NaN, and not a library that a build may lack.
LEFT_OUT = ("huge", "nan", "ck", "magma", "loop")


def size(draw, most):
    return draw.choice(
        [draw.randint(1, 9), draw.randint(1, most), 2 ** draw.randint(0, most.bit_length() - 1)]
    )


def sizes_of(op, draw):
    def some(*most):
        return tuple(size(draw, one) for one in most)

    def maybe(value):
        return draw.choice([None, value])

    image = some(8, 48, *[16] * draw.randint(1, 2))
    if op == "attention":
        shape = (*some(2, 6, 200), draw.choice([size(draw, 128), 8 * draw.randint(1, 16)]))
        return {"shape": shape, "kv_length": maybe(size(draw, 300)), "kv_heads": maybe(size(draw, 2))}
    if op == "matmul":
        return {"shape": some(200, 600, 200), "batch": maybe(size(draw, 4)), "lead": maybe(size(draw, 900))}
    if op in ("layernorm", "rmsnorm"):
        return {"shape": some(*[16] * draw.randint(1, 2), 2048)}
    if op == "groupnorm":
        return {"shape": image, "groups": maybe(size(draw, 8))}
    if op == "conv":
        geometry = {name: draw.randint(1, 3) for name in ("kernel", "stride", "groups")}
        return {"shape": image, "out_channels": size(draw, 32), "padding": draw.randint(0, 1), **geometry}
    if op.startswith("eig"):
        return {"shape": (*some(3), *some(24) * 2)}
    return {"shape": image}


def cases(count, seed, samples):
    """A third are ATen calls: `samples` of torch's own with new numbers."""
    draw, found = random.Random(seed), {}
    named = [op for op in operators().values() if op.listed and op.name != "aten"]
    while len(found) < count:
        op = named[len(found) % len(named)]
        axes = {
            axis.name: draw.choice([value for value in axis.choices if value not in LEFT_OUT])
            for axis in op.axes
            if axis.choices and draw.random() < 0.6
        }
        try:
            if len(found) < count // 3:
                found[vary(draw.choice(samples), seed=draw.randrange(1 << 30))] = None
            else:
                found[make_case(op.name, {**axes, **sizes_of(op.name, draw), "seed": len(found)})] = None
        except LabError:
            continue
    return list(found)


def main(count=10_000, seed=0, path=None):
    with Pool() as pool:
        options = Options(timing=False)
        samples = everything.harvest(pool, pool.machines()[0], {}, False, options).cases
        drawn = [case for case in samples if "uniform=" in case["arguments"]]
        chosen = cases(int(count), int(seed), drawn)
        run = sweep(chosen, local_runners(pool, chosen, None), options, Output(path, overwrite=bool(path)))
    print(f"{run.machine}: {tally(run.results)}")
    for group in by_cause(run):
        if group.is_serious:
            print(f"{group.title}: {group.results[0].message}\n  {command(group.results[0].case)[:400]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
