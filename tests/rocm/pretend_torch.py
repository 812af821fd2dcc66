"""Run right after `import torch`, it makes a CPU build answer as a ROCm one does. FOLDER has its orders.

Nothing here measures an AMD GPU: tensors stay on the CPU. Each part follows the source that it names.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import torch

FOLDER = Path(globals()["FOLDER"])
state = SimpleNamespace(device=0, warned=False, kept=0, profiling=False)


def order(name, default=None):
    return json.loads((FOLDER / "orders.json").read_bytes()).get(name, default)


def gpus():
    return [SimpleNamespace(**gpu) for gpu in order("gpus")]


def happened(what):
    with (FOLDER / "history").open("a", encoding="utf-8") as file:
        file.write(what + "\n")


def elapse(seconds):
    """The test's clock jumps by this much, and then deletes the file."""
    wish = FOLDER / f"{os.getpid()}-{time.time_ns()}-{seconds}.elapse"
    wish.touch()
    while wish.exists():
        time.sleep(0.01)


# torch/cuda/__init__.py is the real one: `device_count` asks amdsmi first, and `is_available` the runtime.
torch.version.hip, torch.version.rocm = "6.5.50421", "7.0.0"
torch._C._cuda_getDeviceCount = lambda: len(gpus())
torch.cuda._device_count_amdsmi = lambda: order("amdsmi", -1)
torch.cuda.get_device_properties = lambda device: gpus()[getattr(device, "index", device)]
torch.cuda.set_device = lambda index: setattr(state, "device", index)
torch.cuda.synchronize = lambda device=None: None
torch.cuda.mem_get_info = lambda: (order("says_free", order("free", 1 << 29)), 16 << 30)
torch.cuda.memory_reserved = lambda: order("cached", 0)
torch.cuda.memory_allocated = lambda: 0
torch.cuda.empty_cache = lambda: happened("emptied")


def miopen_version():
    """torch/backends/cudnn/__init__.py raises only the first time."""
    if order("other_miopen") and not state.warned:
        state.warned = True
        versions = "PyTorch was compiled  against (3, 4, 0) but found runtime version (3, 5, 1)"
        raise RuntimeError(f"cuDNN version incompatibility: {versions}. PyTorch already comes bundled.")
    return 3_005_001


class Event:
    def __init__(self, enable_timing):
        self.at = 0.0

    def record(self):
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return (end.at - self.at) * 1e3 + 20  # so that few samples are taken


class Profile:
    def __enter__(self):
        happened("profiled")
        if order("profiler") == "crashes":
            os.abort()
        return self

    def __exit__(self, *exception):
        pass

    def events(self):
        span = SimpleNamespace(elapsed_us=lambda: 1.0)
        kernel = SimpleNamespace(name="kernel", device_type=torch.autograd.DeviceType.CUDA, time_range=span)
        return [] if order("profiler") or "ROCPROFILER_REGISTER_LIBRARY" in os.environ else [kernel]


def activities():
    """torch/csrc/autograd/init.cpp: without Kineto there is only the CPU."""
    kinds = torch.profiler.ProfilerActivity
    return {kinds.CPU} if order("profiler") == "missing" else {kinds.CPU, kinds.CUDA}


torch.backends.cudnn.version, torch.cuda.Event = miopen_version, Event
torch.profiler.profile, torch.profiler.supported_activities = Profile, activities


def find_convolution(x):
    """MIOpen's FindConvolution: a stored record or the fast mode skips the search, and a search is stored."""
    folder = Path(os.environ.get("MIOPEN_USER_DB_PATH") or FOLDER / "db")
    record = folder / f"{'x'.join(map(str, x.shape))}.ufdb.txt"
    if not record.exists() and os.environ.get("MIOPEN_FIND_MODE") != "2":
        happened("searched")
        if order("search_s"):
            elapse(order("search_s"))
        if order("bad_solver") and os.environ.get("MIOPEN_DEBUG_CONV_GEMM") != "0":
            raise RuntimeError("miopenStatusUnknownError")
        record.touch()


def is_gpu(value):
    return isinstance(value, (str, torch.device)) and str(value).startswith("cuda")


class Gpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is not torch.device and any(map(is_gpu, (*args, *kwargs.values()))):
            if name in ("empty", "ones") and isinstance(args[0], int):  # the timer's scratch
                if 4 * args[0] > order("free", 1 << 29):
                    raise torch.OutOfMemoryError("HIP out of memory. Tried to allocate 256.00 MiB.")
                args = (1,)
            args = ["cpu" if is_gpu(value) else value for value in args]
            kwargs = {key: "cpu" if is_gpu(value) else value for key, value in kwargs.items()}
        if name not in ("conv2d", "batch_norm") or args[0].dtype == torch.float64:
            return func(*args, **kwargs)
        if gpus()[state.device].gcnArchName == "gfx1036":
            raise RuntimeError("HIP error: invalid device function")
        if name == "conv2d" and torch.backends.cudnn.enabled:
            find_convolution(args[0])
        if order("call_s"):
            elapse(order("call_s"))
        return func(*args, **kwargs) * order("factor", 1)


Gpu().__enter__()
