"""Runs in a worker, under a Python that may have only torch: a test's program, under the recorder."""

import functools
import threading
from contextlib import ExitStack
from unittest import mock

import torch
from torch import nn

from rocmlab.worker.recorder.watcher import RecorderOptions
from rocmlab.worker.start_recorder import recording

_MAKERS = ("arange", "empty", "eye", "full", "ones", "rand", "randint", "randn", "tensor", "zeros")


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def _names(device):
    """`randn` and the like make their tensors on the device."""

    def mlp():
        layers = nn.Linear(8, 8), nn.Sequential(nn.LayerNorm(8), nn.GELU()), nn.Linear(8, 2)
        return nn.Sequential(*layers).to(device)

    makers = {name: functools.partial(getattr(torch, name), device=device) for name in _MAKERS}
    return {"torch": torch, "nn": nn, "F": nn.functional, "mlp": mlp, "in_a_thread": in_a_thread, **makers}


def run(folder, device, before, work, after, fault, constants):
    names = _names(device)
    with ExitStack() as undo:
        if device != "cpu":
            torch.cuda.set_device(device)
            undo.callback(torch.cuda.empty_cache)
        undo.callback(names.clear)
        for name, value in constants.items():
            undo.enter_context(mock.patch(f"rocmlab.worker.recorder.{name}", value))
        torch.manual_seed(0)
        exec(compile(before, "before.py", "exec"), names)
        if fault:
            exec(fault, {"torch": torch})
            undo.callback(torch.libraries.pop()._destroy)
        with recording(RecorderOptions(folder)):
            exec(compile(work, "work.py", "exec"), names)
        exec(compile(after, "after.py", "exec"), names)
