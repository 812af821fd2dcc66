"""Workers that serve many tests. A new one costs a start of the GPU, and on Windows an import of torch."""

import re
from contextlib import ExitStack
from dataclasses import replace

from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop
from rocmlab.knowledge.faults import known_fault
from rocmlab.model.codec import decode_result

_LIMIT_S = 1200  # MIOpen compiles and searches on the first call of each shape


class Kept(ExitStack):
    """One worker, until a call to it fails: an error can poison the GPU's context."""

    def __init__(self, pool):
        super().__init__()
        self.pool, self.worker = pool, None

    def call(self, function, **arguments):
        self.worker = self.worker or self.enter_context(self.pool.worker({}, Stop()))
        try:
            reply = self.worker.call(function, arguments, _LIMIT_S, Stop())
            assert not reply.failure, f"{reply.message}\n{reply.log}"
        except BaseException:
            self.close()
            raise
        return reply

    def close(self):
        self.worker = None
        super().close()


class DevicePool(Pool):
    """The pool of a device run. A fault that only replaces a function or a kernel is planted, and undone."""

    def __init__(self, python):
        super().__init__(python)
        self.kept = Kept(self)

    def close(self):
        self.kept.close()
        super().close()

    def reusing(self, runner):
        def run(case, options):
            return self.run_planted(case, runner.machine, options, options.prelude) or runner.run(
                case, options
            )

        return replace(runner, run=run)

    def run_planted(self, case, machine, options, fault):
        """Run a case with `fault` in the kept worker. Return None if it needs a worker of its own."""
        assigns = re.search(r"^torch[\w.]+ = ", fault, re.MULTILINE)
        lasting = re.search(r"abort|sleep|environ|\btorch\.ops\.[\w.]+ = |torch\.libraries", fault)
        if lasting or (fault and not assigns) or options.timing or case.env:
            return None
        self.kept.call("undo.paste", source=fault)
        reply = self.kept.call("execute.run", case=case.to_json(), device=machine.device, timed=False)
        result = replace(decode_result(reply.value), machine=machine.name, log=reply.log)
        if result.verdict == "error":
            self.kept.close()
        else:
            self.kept.call("undo.undo")
        return replace(result, known=known_fault(result, machine))
