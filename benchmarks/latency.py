"""Our warm latency against triton's `do_bench`, and a run against its own repeat. Needs a GPU and triton."""

import torch
from triton.testing import do_bench

import rocmlab
from rocmlab.worker.execute import prepare_case

AXES = {
    "shape": ["96x64x56x56", "24x256x56x56", "48x512x28x28", "192x512x14x14", "4x32x32x64x64"],
    "dtype": ["float32", "float16"],
    "layout": ["contiguous", "channels_last"],
}

if __name__ == "__main__":
    run, repeat = (rocmlab.run("batchnorm", device="cuda:0", **AXES) for _ in range(2))
    ratios = []
    for result in run.results:
        with prepare_case(result.case, "cuda:0") as trial, torch.autograd.set_multithreading_enabled(False):
            trial.reset()
            theirs = do_bench(trial.run, return_mode="median") * 1e3
        ratios.append(result.latency.median_us / theirs)
        print(
            f"{result.case.label():<64}{result.latency.median_us:8.1f} us {theirs:8.1f} us {ratios[-1]:6.3f}"
        )
    print(f"{run.machine}\nours over do_bench: {min(ratios):.3f} to {max(ratios):.3f}")
    print("against its own repeat:", rocmlab.compare(run, repeat).view().headline)
