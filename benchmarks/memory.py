"""Peak memory of checking the 20x896x59x91 case, against the tensors that the operator itself needs."""

import threading
import time

import psutil

from benchmarks.common import report
from rocmlab.engine.plan import make_case, vary
from rocmlab.engine.pool import Pool
from rocmlab.engine.workers import CaseOptions
from rocmlab.ops import operator


def _largest_worker():
    return max(child.memory_info().rss for child in psutil.Process().children(recursive=True))


def growth(case):
    """How much the worker grows beyond what it held after a tiny case."""
    with Pool() as pool:
        machine, untimed = pool.machines("cpu")[0], CaseOptions(timing=False)
        pool.run(vary(case, shape=(2, 2, 2, 2)), machine, untimed)
        before = peak = _largest_worker()
        checking = threading.Thread(target=pool.run, args=(case, machine, untimed))
        checking.start()
        while checking.is_alive():
            peak = max(peak, _largest_worker())
            time.sleep(0.005)
    return peak - before


if __name__ == "__main__":
    for op in ("batchnorm_stats", "batchnorm"):
        case = make_case(op, {"shape": (20, 896, 59, 91), "dtype": "bfloat16", "layout": "channels_last"})
        report(case.label(), growth(case) / 1e6, operator(op).footprint(case) / 1e6, "MB")
