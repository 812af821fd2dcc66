"""Runners on a Ray cluster: one actor for each GPU, or for each node that has none."""

from __future__ import annotations

import importlib
import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from rocmlab.engine.devices import cards, notes_on, of_one_model
from rocmlab.engine.pool import Options, Pool, parse_device
from rocmlab.engine.process import START_S
from rocmlab.engine.runners import Runner, RunnerLost
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result
from rocmlab.model.words import option

POLL_S = 0.2
CONNECT_S = 10.0
# Some releases of Ray hide every GPU from an actor that asked for none.
_SHOW_GPUS = {f"RAY_EXPERIMENTAL_NOSET_{name}_VISIBLE_DEVICES": "1" for name in ("CUDA", "HIP", "ROCR")}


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


def _gpus_seen(python: str | None) -> int:
    with suppress(LabError), Pool(python) as pool:
        return pool.machines()[0].gpus
    return 0


def _package(scratch: Path) -> str:
    """Nodes get this rocmlab with the job, so that all of them judge alike."""
    package = scratch / "rocmlab"
    shutil.copytree(
        Path(__file__).parents[1], package, ignore=shutil.ignore_patterns("__pycache__", "data", "notebooks")
    )
    (package / "data").mkdir()
    for name in ("variables.toml", "faults.toml", "gpus.toml"):  # those that a pool reads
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


def _on(ray: Any, node: Any, work: Any, **options: Any) -> Any:
    strategies: Any = importlib.import_module("ray.util.scheduling_strategies")
    where = strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(work).options(num_cpus=0, scheduling_strategy=where, **options)


def _unlisted(ray: Any, nodes: Mapping[str, Any], python: str | None) -> list[str]:
    """Ray counts AMD GPUs only through a system-wide ROCm, so it misses them under pip's and under WSL."""
    asked = {
        name: _on(ray, node, _gpus_seen, runtime_env={"env_vars": _SHOW_GPUS}).remote(python)
        for name, node in nodes.items()
        if node["Resources"].get("CPU") and not node["Resources"].get("GPU")
    }
    found = []
    for name, pending in asked.items():
        with suppress(ray.exceptions.RayError):
            if count := ray.get(pending, timeout=START_S):
                advice = f"start that node with `ray start --num-gpus {count}`"
                found.append(f"torch sees {count} GPU(s) on {name}, and Ray lists none; {advice}")
    return found


def _described(ray: Any, actors: Mapping[str, Any], python: str | None, device: str) -> list[Machine]:
    asked = {name: actor.describe.remote(python, device) for name, actor in actors.items()}
    machines = []
    for name, pending in asked.items():
        try:
            machine = ray.get(pending, timeout=START_S)
        except ray.exceptions.RayError as error:  # also when another job keeps the GPU
            machine = str(error).strip().splitlines()[-1]
        if isinstance(machine, str):
            raise LabError(f"{name}: {machine}")
        machines.append(replace(machine, name=name))
    return machines


def chosen(machines: Sequence[Machine], each_kind: bool) -> tuple[list[Machine], tuple[str, ...]]:
    """Those that take cases, and the run's notes. Each is named after its node, as in `node1/gpu0`."""
    nodes = groupby(machines, lambda machine: machine.name.partition("/")[0])
    used = [machine for _, own in nodes for machine in cards(list(own))]
    advice = "An integrated GPU beside a card takes no cases."
    if not each_kind and used[0].kind != "cpu" and of_one_model(used) != used:
        used = of_one_model(used)
        advice = f"Cases are split among GPUs of one model; {option('each_kind', True)} tests each."
    return used, notes_on(used, machines, advice)


@contextmanager
def cluster_runners(
    address: str, python: str | os.PathLike[str] | None, device: str | None, each_kind: bool = True
) -> Iterator[list[Runner]]:
    """`each_kind` says that every kind of device gets all the cases, so that unlike GPUs may take part."""
    device, python = parse_device(device), os.fspath(python) if python else None
    _check_address(address)
    try:
        ray: Any = importlib.import_module("ray")
    except ImportError:
        raise LabError('Ray is not installed; in the rocmlab folder, run: pip install ".[ray]"') from None
    with ExitStack() as stack:
        _connect(ray, address, stack)
        alive = sorted(
            (node for node in ray.nodes() if node["Alive"]),
            key=lambda n: (n["NodeManagerAddress"], n["NodeID"]),
        )
        nodes = {f"node{number}": node for number, node in enumerate(alive, 1)}
        gpus = [0 if device == "cpu" else int(node["Resources"].get("GPU", 0)) for node in alive]
        unlisted = [] if device == "cpu" else _unlisted(ray, nodes, python)
        if unlisted and not any(gpus):
            raise LabError(f"{unlisted[0]}, or pass {option('device', 'cpu')}")
        actors = {}
        for (name, node), count in zip(nodes.items(), gpus):
            # Nodes without a GPU work only when none has one, and a head with no CPUs never does.
            for index in range(count if any(gpus) else bool(node["Resources"].get("CPU"))):
                actor = _on(ray, node, _Station, num_gpus=int(count > 0)).remote()
                stack.callback(ray.kill, actor)
                actors[f"{name}/{f'gpu{index}' if count else 'cpu'}"] = actor
        if not actors:
            raise LabError(f"the Ray cluster at {address} has no node with a CPU or a GPU")
        machines = _described(ray, actors, python, device or ("cuda" if any(gpus) else "cpu"))
        used, notes = chosen(machines, each_kind)
        notes += tuple(f"Not tested: {one}." for one in unlisted)
        yield [Runner(m, partial(_run, ray, actors[m.name], m.name), notes) for m in used]
