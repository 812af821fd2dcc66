"""`rocmlab.watch`, with its block in a worker: the Python under test cannot import the lab."""

import tempfile
from pathlib import Path
from unittest import mock

from rocmlab.api import watch
from rocmlab.investigation.recording.journals import Journals
from rocmlab.worker import describe
from tests import probes, target
from tests.reuse import Kept

_RECORDED = str(Path(__file__).with_name("worker") / "recorded.py")


class Watched(Kept):
    printed = ""  # by the last program

    def __call__(self, work, fault="", before="", after="", constants=None):
        """Only `work` is watched. `fault` is from `around_kernel`; `constants` replace the recorder's."""
        if fault:
            probes.require(self.pool, "get_kernel")
        machine = target.machine_of(self.pool)
        sources = [target.placed(source).lstrip("\n") for source in (before, work, after, fault)]
        with tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as folder:
            arguments = (folder, machine.device, *sources, constants or {})
            source = f"import runpy\nrunpy.run_path({_RECORDED!r})['run'](*{arguments!r})"
            self.printed = self.call("execute.paste", source=source).log
            with mock.patch.object(describe, "machines", lambda name, *_: self.pool.machines(name)):
                investigation = watch.investigation_of_block(Journals(Path(folder)), None)
        assert investigation.call_summary.devices[0] == machine.device, (
            f"the program ran on {investigation.call_summary.devices}"
        )
        return investigation
