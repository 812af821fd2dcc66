"""Planted faults in forks of the session's pool, where `plant` would need a new Python for each."""

import textwrap
from dataclasses import replace

from rocmlab.engine.plan import make_case
from rocmlab.engine.workers import CaseOptions
from tests.target import IS_DEVICE_RUN, machine_of, placed


class Planted:
    """A pool whose workers run `fault` before anything else."""

    def __init__(self, pool, fault=""):
        self.pool, self.python, self.side = pool, pool.python, pool.side
        self.hooks, self.tell_hooks = pool.hooks, pool.tell_hooks
        self.source = textwrap.dedent(fault)
        # In a namespace of its own, as a fault inside torch would be.
        self.fault = f"exec({self.source!r}, {{'torch': torch}})\n"
        self.fault += "torch.set_num_threads(1)\n"  # on a busy machine, threads spend their time waiting
        self.machine, self.forks, self.start_ahead = machine_of(pool), pool.forks, pool.start_ahead

    def run(self, case, machine, options):
        return self.pool.run(case, machine, replace(options, prelude=self.fault + options.prelude))

    def call(self, function, *, prelude, **arguments):
        return self.pool.call(function, prelude=self.fault + prelude, **arguments)

    def result(self, op, env=None, timeout=60, **axes):
        case, options = make_case(op, axes, env), CaseOptions(False, timeout, fresh=True)
        reused = IS_DEVICE_RUN and self.pool.run_planted(case, self.machine, options, self.source)
        return reused or self.run(case, self.machine, options)

    def complaint(self, source):
        """Run `source` in a fresh worker. Empty if it would exit 0."""
        guarded = (
            f"try:\n    exec({placed(source)!r}, {{'torch': torch}})\n"
            "except SystemExit as end:\n    assert not end.code, end.code\n"
        )
        reply = self.pool.call("execute.paste", source=self.fault + guarded)
        complaint = reply.failure and f"{reply.message}\n{reply.log}"
        print(complaint or "", end="")  # pytest would cut it short
        return complaint


def wrapped(name, body):
    """A fault in the function `name`. `body` has `x`, `args`, `kwargs` and `real()`."""
    return (
        f"import os, time\noriginal, state = {name}, []\n"
        "def faulty(x, *args, **kwargs):\n"
        "    real = lambda: original(x, *args, **kwargs)\n"
        f"{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        f"    return real()\n{name} = faulty\n"
    )


BATCH_NORM, CONV = "torch.nn.functional.batch_norm", "torch.nn.functional.conv2d"
# As on an RX 9060 XT under Windows: MIOpen cannot compile its batch norm, and says why only on stderr.
MIOPEN_BATCH_NORM = wrapped(
    "torch.batch_norm",
    """
    if torch.backends.cudnn.enabled:
        os.write(2, b"MIOpen(HIP): Error [Compile] HIPRTC_ERROR_COMPILATION (6)\\n"
                    b"fatal error: 'type_traits' file not found\\n")
        raise RuntimeError("miopenStatusUnknownError")
    """,
)
# Batch norm breaks once a transposed convolution has run.
LEAK = wrapped(
    "torch.nn.functional.conv_transpose2d", "torch.leaked = True"
) + "exec({!r}, {{'torch': torch}})\n".format(
    wrapped(BATCH_NORM, "if hasattr(torch, 'leaked') and x.dtype == torch.float32: return real() + 1")
)


def after_leak(lab):
    """The finding that a sweep with this history gives."""
    shape = (2, 4, 6, 6)
    earlier = [make_case("eigh", {"shape": (n, n)}) for n in (2, 3, 4, 5)]
    earlier.insert(2, make_case("conv", {"shape": shape, "transposed": True, "vendor": False}))
    for index, case in enumerate([*earlier, make_case("batchnorm", {"shape": shape})]):
        result = lab.run(case, lab.machine, CaseOptions(False, fresh=index == 0))
    assert result.depends_on == tuple(earlier)
    return result
