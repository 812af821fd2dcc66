"""Runners on a Ray cluster: one actor for each GPU, or for each node that has none."""

from __future__ import annotations

import importlib
import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from rocmlab.engine.pool import Options, Pool
from rocmlab.engine.process import START_S
from rocmlab.engine.runners import Runner, RunnerLost
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result

POLL_S = 0.2
CONNECT_S = 10.0


class _Station:
    """Lives on a node. Cases still run in workers of their own, so a crash does not cost the actor."""

    def describe(self, python: str | None, device: str | None) -> Machine | str:
        try:
            self.pool = Pool(python)
            self.machine = self.pool.machines(device)[0]  # Ray shows an actor only the GPU that it was given
        except LabError as error:
            return str(error)
        return self.machine

    def run(self, case: Case, timing: bool, timeout: float) -> Result:
        return self.pool.run(case, self.machine, Options(timing, timeout))


def _package(scratch: Path) -> str:
    """Nodes get this rocmlab with the job, so that all of them judge alike."""
    package = scratch / "rocmlab"
    shutil.copytree(
        Path(__file__).parents[1], package, ignore=shutil.ignore_patterns("__pycache__", "data", "notebooks")
    )
    (package / "data").mkdir()
    for name in ("variables.toml", "faults.toml"):  # those that a pool reads
        shutil.copy(DATA / name, package / "data")
    return str(package)


def _check_address(address: str) -> None:
    """Ray itself retries a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        url = urlsplit(address if "//" in address else f"//{address}")
        if not url.hostname or not url.port:
            raise ValueError("give HOST:PORT, or auto")
        socket.create_connection((url.hostname, url.port), CONNECT_S).close()
    except (OSError, ValueError) as error:
        raise LabError(f"cannot reach a Ray cluster at {address}: {error}") from None
    if url.hostname in ("127.0.0.1", "localhost", "::1") and not _answers_elsewhere(url.port):
        # Ray would swap this for the machine's outer address, where such a head does not listen.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


def _answers_elsewhere(port: int) -> bool:
    with suppress(psutil.Error):
        listening = (c.laddr for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
        return any(where and where.port == port and where.ip in ("0.0.0.0", "::") for where in listening)
    return True


def _connect(ray: Any, address: str, stack: ExitStack) -> None:
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    try:
        ray.init(
            address,
            runtime_env={"py_modules": [_package(scratch)]},
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise LabError(f"cannot reach a Ray cluster at {address}: {str(error).splitlines()[0]}") from None
    stack.callback(ray.shutdown)


def _run(ray: Any, actor: Any, name: str, case: Case, options: Options) -> Result:
    pending = actor.run.remote(case, options.timing, options.timeout)
    try:
        while not ray.wait([pending], timeout=POLL_S)[0]:
            options.stop.check()
        result: Result = ray.get(pending)
    except ray.exceptions.RayError:
        raise RunnerLost from None
    return replace(result, machine=name)


@contextmanager
def cluster_runners(
    address: str, python: str | os.PathLike[str] | None, device: str | None
) -> Iterator[list[Runner]]:
    _check_address(address)
    try:
        ray: Any = importlib.import_module("ray")
    except ImportError:
        raise LabError('Ray is not installed; in the rocmlab folder, run: pip install ".[ray]"') from None
    strategies: Any = importlib.import_module("ray.util.scheduling_strategies")
    with ExitStack() as stack:
        _connect(ray, address, stack)
        nodes = sorted(
            (node for node in ray.nodes() if node["Alive"]),
            key=lambda n: (n["NodeManagerAddress"], n["NodeID"]),
        )
        gpus = [0 if device == "cpu" else int(node["Resources"].get("GPU", 0)) for node in nodes]
        actors = {}
        for number, (node, count) in enumerate(zip(nodes, gpus), 1):
            # Nodes without a GPU work only when none has one, and a head with no CPUs never does.
            for index in range(count if any(gpus) else bool(node["Resources"].get("CPU"))):
                where = strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                actor = (
                    ray.remote(_Station)
                    .options(num_cpus=0, num_gpus=int(count > 0), scheduling_strategy=where)
                    .remote()
                )
                stack.callback(ray.kill, actor)
                actors[f"node{number}/{f'gpu{index}' if count else 'cpu'}"] = actor
        if not actors:
            raise LabError(f"the Ray cluster at {address} has no node with a CPU or a GPU")
        chosen = device or ("cuda" if any(gpus) else "cpu")
        asked = {
            name: actor.describe.remote(python and os.fspath(python), chosen)
            for name, actor in actors.items()
        }
        runners = []
        for name, pending in asked.items():
            try:
                machine = ray.get(pending, timeout=START_S)
            except ray.exceptions.RayError as error:  # also when another job keeps the GPU
                machine = str(error).strip().splitlines()[-1]
            if isinstance(machine, str):
                raise LabError(f"{name}: {machine}")
            runners.append(Runner(replace(machine, name=name), partial(_run, ray, actors[name], name)))
        yield runners
