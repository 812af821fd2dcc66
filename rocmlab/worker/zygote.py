"""Forking fresh workers from a process that has only imported torch. Other systems spawn them."""

from __future__ import annotations

import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from rocmlab.model.case import Env
from rocmlab.worker import serve, supervisor, wire

_GPU_DEVICES = ("/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/nvidia")


def can_fork() -> bool:
    """Return whether a fork would have a working GPU.

    Some builds and variables start the GPU runtime during the import, and a fork then has none.
    """
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(descriptor.readlink()).startswith(_GPU_DEVICES):
                return False
    return True


if sys.platform == "linux":

    def fork(socket_fd: int, env: Env) -> None:
        """Start a supervisor and its worker on the three pipes that the lab has just sent."""
        with socket.socket(fileno=os.dup(socket_fd)) as channel:
            _, pipes, _, _ = socket.recv_fds(channel, 1, 3)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
        if os.fork() == 0:
            try:
                for standard, pipe in enumerate(pipes):
                    os.dup2(pipe, standard)
                for descriptor in (*pipes, *wire.channel, socket_fd):
                    os.close(descriptor)
                _become_supervisor(env)
            finally:
                os._exit(1)
        for pipe in pipes:
            os.close(pipe)

    def _become_supervisor(env: Env) -> None:
        """Fork the worker, with the variables `env`, and supervise it until it ends."""
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        read, write = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.setsid()
            os.dup2(read, 0)
            os.close(read)
            os.close(write)
            for name, value in env.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            serve.main()
        os.close(read)

        def kill() -> None:
            supervisor.kill_group(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)  # it may not lead its group yet

        supervisor.supervise(pid, write, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), kill)
