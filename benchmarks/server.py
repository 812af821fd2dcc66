"""From the command to a proven fix for a server that fails, against one plain start and request.

    python -m benchmarks.server PYTHON ASK SCRIPT [ARGUMENTS]

The shell command ASK stands for the user: it waits until the server is up, makes the request that fails, and
ends once that is done. The script runs in its own folder.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import report

if __name__ == "__main__":
    python, ask, script, *arguments = sys.argv[1:]
    home, quiet = Path(script).parent, {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for _ in range(2):  # the first start fills the caches
        start = time.perf_counter()
        with subprocess.Popen([python, script, *arguments], cwd=home, **quiet) as server:
            subprocess.run(ask, shell=True, check=True)
            plain = time.perf_counter() - start
            server.kill()
    with tempfile.TemporaryDirectory() as folder:
        words = ["investigate", script, "--python", python, "--cwd", home, "--json", "--out", folder]
        start = time.perf_counter()
        with subprocess.Popen(ask, shell=True, **quiet) as user:
            command = [sys.executable, "-m", "rocmlab", *words, "--", *arguments]
            done = subprocess.run(command, stdout=subprocess.PIPE, **quiet)
            ours = time.perf_counter() - start
            user.kill()
    answer = json.loads(done.stdout)
    print(*answer["answer"], sep="\n")
    assert answer["workaround"]["proven"]
    report("From the command to its last file, against one plain start and request", ours, plain)
