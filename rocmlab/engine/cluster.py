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

from rocmlab.engine.pool import CaseOptions, Pool, parse_device
from rocmlab.engine.process import START_S
from rocmlab.engine.runners import Runner, RunnerLost, cards, notes_on_devices, of_one_model
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result
from rocmlab.model.words import spell_option

POLL_S = 0.2
CONNECT_S = 10.0
# Some releases of Ray hide every GPU from an actor that asked for none.
_SHOW_GPUS = {f"RAY_EXPERIMENTAL_NOSET_{name}_VISIBLE_DEVICES": "1" for name in ("CUDA", "HIP", "ROCR")}


class _NodeActor:
    """The Ray actor for one device. Cases still run in workers of their own, so a crash does not cost it."""

    def describe(self, python: str | None, device: str | None) -> Machine | str:
        """Return this actor's machine, or why its torch cannot be used."""
        try:
            self.pool = Pool(python)
            self.machine = self.pool.machines(device)[0]  # Ray shows an actor only the GPU that it was given
        except LabError as error:
            return str(error)
        return self.machine

    def run(self, case: Case, timing: bool, timeout: float) -> Result:
        return self.pool.run(case, self.machine, CaseOptions(timing, timeout))


def _gpus_seen(python: str | None) -> int:
    """Return how many GPUs torch sees on this node, or 0 if it cannot be used."""
    with suppress(LabError), Pool(python) as pool:
        return pool.machines()[0].gpus
    return 0


def _copy_package(scratch: Path) -> str:
    """Copy this rocmlab into `scratch`, and return where.

    Nodes get it with the job, so that all judge alike.
    """
    package = scratch / "rocmlab"
    shutil.copytree(
        Path(__file__).parents[1], package, ignore=shutil.ignore_patterns("__pycache__", "data", "notebooks")
    )
    (package / "data").mkdir()
    for name in ("variables.toml", "faults.toml", "gpus.toml"):  # those that a pool reads
        shutil.copy(DATA / name, package / "data")
    return str(package)


def _check_address(address: str) -> None:
    """Raise LabError unless something listens at `address`. Ray would retry a wrong one for many minutes."""
    if address == "auto":
        return
    try:
        url = urlsplit(address if "//" in address else f"//{address}")
        if not url.hostname or not url.port:
            raise ValueError("give HOST:PORT, or auto")
        socket.create_connection((url.hostname, url.port), CONNECT_S).close()
    except (OSError, ValueError) as error:
        raise LabError(f"cannot reach a Ray cluster at {address}: {error}") from None
    if url.hostname in ("127.0.0.1", "localhost", "::1") and not _listens_on_all_addresses(url.port):
        # Ray would swap this for the machine's outer address, where such a head does not listen.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


def _listens_on_all_addresses(port: int) -> bool:
    """Return whether this machine listens at `port` on more than its loopback address, or cannot tell."""
    with suppress(psutil.Error):
        listening = (
            connection.laddr
            for connection in psutil.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        )
        return any(where and where.port == port and where.ip in ("0.0.0.0", "::") for where in listening)
    return True


def _connect(ray: Any, address: str, stack: ExitStack) -> None:
    """Connect to the cluster until `stack` closes, unless the caller has connected already."""
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    try:
        ray.init(
            address,
            runtime_env={"py_modules": [_copy_package(scratch)]},
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise LabError(f"cannot reach a Ray cluster at {address}: {str(error).splitlines()[0]}") from None
    stack.callback(ray.shutdown)


def _run_on_actor(ray: Any, actor: Any, name: str, case: Case, options: CaseOptions) -> Result:
    """Return the result of a case on one actor. Raise RunnerLost if its node is gone."""
    pending = actor.run.remote(case, options.timing, options.timeout)
    try:
        while not ray.wait([pending], timeout=POLL_S)[0]:
            options.stop.check()
        result: Result = ray.get(pending)
    except ray.exceptions.RayError:
        raise RunnerLost from None
    return replace(result, machine=name)


def _pinned_to(ray: Any, node: Any, work: Any, **options: Any) -> Any:
    """Return a function or a class as a remote one that runs only on `node`."""
    strategies: Any = importlib.import_module("ray.util.scheduling_strategies")
    where = strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(work).options(num_cpus=0, scheduling_strategy=where, **options)


def _unlisted_gpus(ray: Any, nodes: Mapping[str, Any], python: str | None) -> list[str]:
    """Return a clause for each node where torch sees GPUs and Ray lists none.

    Ray counts AMD GPUs only through a system-wide ROCm, so it misses them under pip's and under WSL.
    """
    asked = {
        name: _pinned_to(ray, node, _gpus_seen, runtime_env={"env_vars": _SHOW_GPUS}).remote(python)
        for name, node in nodes.items()
        if node["Resources"].get("CPU") and not node["Resources"].get("GPU")
    }
    clauses = []
    for name, pending in asked.items():
        with suppress(ray.exceptions.RayError):
            if count := ray.get(pending, timeout=START_S):
                advice = f"start that node with `ray start --num-gpus {count}`"
                clauses.append(f"torch sees {count} GPU(s) on {name}, and Ray lists none; {advice}")
    return clauses


def _describe_machines(ray: Any, actors: Mapping[str, Any], python: str | None, device: str) -> list[Machine]:
    """Return each actor's machine under the actor's name. Raise LabError if one cannot be used."""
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


def choose_machines(machines: Sequence[Machine], each_kind: bool) -> tuple[list[Machine], tuple[str, ...]]:
    """Return the machines that take cases, and the run's notes.

    Each is named after its node, as `node1/gpu0`.
    """
    nodes = groupby(machines, lambda machine: machine.name.partition("/")[0])
    used = [machine for _, of_node in nodes for machine in cards(list(of_node))]
    advice = "An integrated GPU beside a card takes no cases."
    if not each_kind and used[0].kind != "cpu" and of_one_model(used) != used:
        used = of_one_model(used)
        advice = f"Cases are split among GPUs of one model; {spell_option('each_kind', True)} tests each."
    return used, notes_on_devices(used, machines, advice)


def _start_actors(
    ray: Any, nodes: Mapping[str, Any], gpus: Sequence[int], stack: ExitStack
) -> dict[str, Any]:
    """Start an actor for each GPU until `stack` closes, and return them by name.

    `gpus` has each node's count. Nodes without a GPU work only when none has one, and a head with no CPUs
    never does.
    """
    actors = {}
    for (name, node), count in zip(nodes.items(), gpus):
        devices = [f"gpu{index}" for index in range(count)]
        if not any(gpus) and node["Resources"].get("CPU"):
            devices = ["cpu"]
        for device in devices:
            actor = _pinned_to(ray, node, _NodeActor, num_gpus=1 if count else 0).remote()
            stack.callback(ray.kill, actor)
            actors[f"{name}/{device}"] = actor
    return actors


@contextmanager
def cluster_runners(
    address: str, python: str | os.PathLike[str] | None, device: str | None, each_kind: bool = True
) -> Iterator[list[Runner]]:
    """Give a `with` block one runner for each device of the cluster at `address`.

    `each_kind` says that every kind of device gets all the cases, so that unlike GPUs may take part.
    """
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
            key=lambda node: (node["NodeManagerAddress"], node["NodeID"]),
        )
        nodes = {f"node{number}": node for number, node in enumerate(alive, 1)}
        gpus = [0 if device == "cpu" else int(node["Resources"].get("GPU", 0)) for node in alive]
        unlisted = [] if device == "cpu" else _unlisted_gpus(ray, nodes, python)
        if unlisted and not any(gpus):
            raise LabError(f"{unlisted[0]}, or pass {spell_option('device', 'cpu')}")
        actors = _start_actors(ray, nodes, gpus, stack)
        if not actors:
            raise LabError(f"the Ray cluster at {address} has no node with a CPU or a GPU")
        machines = _describe_machines(ray, actors, python, device or ("cuda" if any(gpus) else "cpu"))
        used, notes = choose_machines(machines, each_kind)
        notes += tuple(f"Not tested: {clause}." for clause in unlisted)
        yield [
            Runner(machine, partial(_run_on_actor, ray, actors[machine.name], machine.name), notes)
            for machine in used
        ]
