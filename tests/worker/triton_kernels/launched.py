"""A program that launches many kernels under the recorder: `python launched.py DEVICE JOURNALS [NAME ...]`.

Each function with `@launches` launches the kernel of its own name, less the word `launch_`. On the CPU,
Triton's interpreter makes the launch. Where that is wrong or unsafe, `by` does it with torch.
"""

import gc
import os
import signal
import sys
from collections import namedtuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh

from rocmlab.worker.recorder.judged_work import own_work
from rocmlab.worker.recorder.watcher import RecorderOptions
from rocmlab.worker.start_recorder import recording
from rocmlab.worker.triton_kernels.process import InterpreterProcess

DEVICE, JOURNALS, *NAMES = sys.argv[1:]
ON_CPU = DEVICE == "cpu"
LAUNCHES, STAND_INS, AFTERWARDS = {}, {}, {}
HALF = tl.constexpr(0.5)
Layout = namedtuple("Layout", "length stride")


def launches(function):
    LAUNCHES[function.__name__.removeprefix("launch_")] = function


def by(stand_in=None, then=None):
    """On the CPU, `stand_in` takes the launch's place. `then` spoils the result, as a compiler might."""

    def register(kernel):
        if stand_in and ON_CPU:
            STAND_INS[kernel.__name__] = stand_in
        if then:
            AFTERWARDS[kernel.__name__] = then
        return kernel

    return register


def run_as_registered(kernel, *args, **kwargs):
    with own_work():
        name = kernel.fn.__name__
        STAND_INS[name](*args) if name in STAND_INS else TRITONS_RUN(kernel, *args, **kwargs)
        AFTERWARDS.get(name, lambda *args: None)(*args)


def randn(*shape, dtype=torch.float32, scale=1):
    return (torch.randn(shape) * scale).to(dtype).to(DEVICE)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def normalized(x):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True))


@triton.jit
def row_of(N: tl.constexpr):
    return tl.program_id(0) * N + tl.arange(0, N)


# Healthy kernels.


@triton.jit
@by(lambda x, y, n: y.copy_(normalized(x)))
def norm_in_bfloat16(x, y, N: tl.constexpr):
    values = tl.load(x + row_of(N)).to(tl.float32)
    tl.store(y + row_of(N), values * tl.rsqrt(tl.sum(values * values) / N))


@launches
def launch_norm_in_bfloat16():
    x = randn(300, 256, dtype=torch.bfloat16, scale=300)
    norm_in_bfloat16[(300,)](x, torch.empty_like(x), 256)


@triton.jit
@by(lambda a, b, c, *sizes: torch.mm(a, b, out=c))
def product(a, b, c, M, N, K, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns, inner = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        at = start.to(tl.int64) + inner
        left = tl.load(a + rows[:, None] * K + at[None, :], rows[:, None] < M and at[None, :] < K, 0.0)
        right = tl.load(
            b + at[:, None] * N + columns[None, :], (at[:, None] < K) & (columns[None, :] < N), 0.0
        )
        total = tl.dot(left, right, total)
    tl.store(c + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


@launches
def launch_product():
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        a, b = randn(100, 300, dtype=dtype), randn(300, 70, dtype=dtype)
        product[(4, 3)](a, b, zeros(100, 70, dtype=dtype), 100, 70, 300, 32)
    if not ON_CPU:  # an H100 sums these with few digits, and loses 7% of them
        a, b = (
            torch.rand(shape, device=DEVICE).to(torch.float8_e4m3fn) for shape in [(64, 4096), (4096, 64)]
        )
        product[(1, 1)](a, b, zeros(64, 64), 64, 64, 4096, 64)


@triton.jit
@by(lambda x, n: x.copy_(0.5 * x.tanh() + x.abs().pow(1.5).log1p()))
def in_place_with_libdevice(x, N: tl.constexpr):
    values = tl.load(x + row_of(N))
    tl.store(x + row_of(N), HALF * tanh(values) + libdevice.log1p(libdevice.pow(tl.abs(values), 1.5)))


@launches
def launch_in_place_with_libdevice():
    in_place_with_libdevice[(64,)](randn(64, 128), 128)


@triton.jit
def dropout(x, y, seed, share, N: tl.constexpr, DTYPE: tl.constexpr, ACTIVATION: tl.constexpr):
    values = ACTIVATION(tl.load(x + row_of(N)).to(DTYPE).to(tl.float32))
    tl.store(y + row_of(N), tl.where(tl.rand(seed, row_of(N)) > share, values / (1 - share), 0))


@triton.jit
def swish(x):
    return x * tl.sigmoid(x)


@launches
def launch_dropout():
    dropout[lambda named: (1024 // named["N"],)](randn(1024), zeros(1024), 7, 0.3, 256, tl.float16, swish)


@triton.jit
def few_atomics(x, total, largest, N: tl.constexpr):
    values = tl.load(x + row_of(N))
    tl.atomic_add(total + tl.arange(0, N) % 4, values)
    tl.atomic_max(largest, tl.max(values / 3))


@launches
def launch_few_atomics():
    few_atomics[(12,)](randn(12, 16), zeros(4), zeros(1), 16)


@triton.jit
def many_atomics(x, total, N: tl.constexpr):
    tl.atomic_add(total + tl.arange(0, N), tl.load(x + row_of(N)))


@launches
def launch_many_atomics():
    many_atomics[(600,)](randn(600, 2048), zeros(2048), 2048)


@triton.jit
@by(lambda x, y, scales, n: y.copy_((x / scales.copy_(x.abs().amax(1, True).float() / 127)).round()))
def to_int8(x, y, scales, N: tl.constexpr):
    values = tl.load(x + row_of(N)).to(tl.float32)
    scale = tl.max(tl.abs(values)) / 127
    tl.store(scales + tl.program_id(0), scale)
    tl.store(y + row_of(N), libdevice.rint(values / scale).to(tl.int8))


@launches
def launch_to_int8():
    x = torch.arange(-254, 258, device=DEVICE).clamp(max=254).mul(0.375).half().repeat(8, 1)  # full of ties
    to_int8[(8,)](x, zeros(8, 512, dtype=torch.int8), zeros(8, 1), 512)


@triton.jit
@by(lambda x, y, n: y.copy_((x * 200).clamp(-448, 448)))
def to_float8(x, y, N: tl.constexpr):
    tl.store(y + row_of(N), (tl.load(x + row_of(N)) * 200).to(y.dtype.element_ty))


@launches
def launch_to_float8():
    to_float8[(4,)](randn(4, 256), torch.empty(4, 256, dtype=torch.float8_e4m3fn, device=DEVICE), 256)


def scaled_by_torch(a, scales, b, c):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    numbers = torch.cat([sizes, -sizes])[torch.stack([a & 15, a >> 4], -1).flatten(1).long()]
    c.copy_(numbers * (2 ** (scales - 127.0)).repeat_interleave(32, 1) @ b.float())


@triton.jit
@by(scaled_by_torch)
def product_in_float4(a, scales, b, c):
    rows, inner = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    left = tl.load(a + rows * 32 + tl.arange(0, 32)[None, :])
    factors = tl.load(scales + rows * 2 + tl.arange(0, 2)[None, :])
    right = tl.load(b + rows * 64 + inner)
    tl.store(c + rows * 64 + inner, tl.dot_scaled(left, factors, "e2m1", right, None, "bf16"))


@launches
def launch_product_in_float4():
    a, scales = (
        torch.randint(*ends, (64, n)).byte().to(DEVICE) for *ends, n in [(0, 256, 32), (124, 130, 2)]
    )
    product_in_float4[(1,)](a, scales, randn(64, 64, dtype=torch.bfloat16), zeros(64, 64))


@triton.jit
def after_a_graph_break(x, y, N: tl.constexpr):
    tl.store(y + row_of(N), tl.load(x + row_of(N)) + 1)


@launches
def launch_after_a_graph_break():
    def function(x, y):
        try:  # Dynamo cannot resume in here, so it runs the whole function as Python
            torch._dynamo.graph_break()
            after_a_graph_break[(2,)](x, y, 32)
        finally:
            pass

    torch.compile(function, backend="eager")(randn(64), zeros(64))
    assert not [name for name in torch._dynamo.utils.counters["graph_break"] if "rocmlab" in name]


@triton.jit
@by(
    lambda x, y, n: y.copy_(
        (x.long() % 2**32 * 1000 >> 32) + (x / 8).int() + x[x >= 0].bincount(minlength=32)
    )
)
def whole_numbers(x, y, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    counts = tl.histogram(values, N, values >= 0)
    tl.store(y + tl.arange(0, N), tl.umulhi(values, tl.full((N,), 1000, tl.int32)) + values // 8 + counts)


@launches
def launch_whole_numbers():
    whole_numbers[(1,)](
        torch.arange(-32, 32, 2, dtype=torch.int32, device=DEVICE), zeros(32, dtype=torch.int32), 32
    )


@triton.jit
def skips_a_row(x, y, N: tl.constexpr):
    if tl.program_id(0) != 123:
        tl.store(y + row_of(N), tl.load(x + row_of(N)))


@launches
def launch_skips_a_row():
    for _ in range(3):
        skips_a_row[(200,)](randn(200, 32), zeros(200, 32) + torch.nan, 32)  # as `torch.empty` may give


def add_rows_backwards(x, rows, total, *sizes):
    for row, values in zip(rows.flip(0), x.flip(0)):
        total[row] += values


@triton.jit
@by(add_rows_backwards)
def atomics_in_float16(x, rows, total, M: tl.constexpr, N: tl.constexpr):
    at, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    tl.atomic_add(total + tl.load(rows + at) * N + columns, tl.load(x + at * N + columns))


@launches
def launch_atomics_in_float16():
    x, rows = randn(64, 128, dtype=torch.float16), torch.arange(64, device=DEVICE).clamp(2)
    atomics_in_float16[(1,)](x, rows, zeros(64, 128, dtype=torch.float16), 64, 128)


@triton.jit
def recurrence(gate, value, later_gate, later_value):
    return gate * later_gate, value * later_gate + later_value


@triton.jit
def scans_and_indexes(x, y, best, layout, N: tl.constexpr):
    at = tl.program_id(0) * layout.stride + tl.arange(0, N)
    values = tl.load(x + at, tl.arange(0, N) < layout.length, 0.0)
    _, states = tl.associative_scan((tl.sigmoid(values), values), 0, recurrence)
    tl.store(y + at, states + tl.cumsum(values, 0, reverse=True), tl.arange(0, N) < layout.length)
    tl.store(best + tl.program_id(0), tl.argmax(values, 0))


@launches
def launch_scans_and_indexes():
    scans_and_indexes[(3,)](randn(3, 30), zeros(3, 30), zeros(3, dtype=torch.int64), Layout(30, 30), 32)


@triton.jit
def descriptors(x, y, N: tl.constexpr):
    y.store([tl.program_id(0) * N, 0], x.load([tl.program_id(0) * N, 0]) * 3)


@launches
def launch_descriptors():
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, y = (TensorDescriptor.from_tensor(t, [16, 16]) for t in (randn(40, 16), zeros(40, 16)))
    descriptors[(3,)](x, y, 16)


@triton.jit
def block_pointers(x, y, M, N: tl.constexpr):
    start = tl.program_id(0) * N
    block = tl.load(tl.make_block_ptr(x, (M, N), (N, 1), (start, 0), (N, N), (1, 0)), boundary_check=(0,))
    tl.store(tl.make_block_ptr(y, (M, N), (N, 1), (start, 0), (N, N), (1, 0)), block * 3, boundary_check=(0,))


@launches
def launch_block_pointers():
    block_pointers[(3,)](randn(40, 16), zeros(40, 16), 40, 16)


@triton.jit
def fills_a_cache(x, cache, slots, N: tl.constexpr):
    tl.store(cache + tl.load(slots + tl.program_id(0)) * N + tl.arange(0, N), tl.load(x + row_of(N)))


@launches
def launch_fills_a_cache():
    slots = torch.tensor([0, *range(5, 60), 0, 0, 61], device=DEVICE)  # as padding does, some share a slot
    fills_a_cache[(59,)](randn(59, 64), torch.full((9000, 64), torch.nan, device=DEVICE), slots, 64)


@triton.jit
@by(lambda x, y, n, block: y.copy_(x * 2))
def reads_too_far_harmlessly(x, y, n, N: tl.constexpr):
    tl.store(y + row_of(N), tl.load(x + row_of(N)) * 2, row_of(N) < n)


@launches
def launch_reads_too_far_harmlessly():
    reads_too_far_harmlessly[(4,)](randn(100), zeros(100), 100, 32)


def timed_by_warps(call, quantiles):
    call()
    return [TRIED.pop()] * 3


TRIED = [3.0, 1.0, 2.0]


@triton.autotune([triton.Config({"SHIFT": shift}) for shift in (1, 0, 2)], key=[], do_bench=timed_by_warps)
@triton.heuristics({"N": lambda named: named["x"].shape[1]})
@triton.jit
@by(then=lambda x, y: y.add_(len(TRIED)))  # only the trial launches are spoilt
def tuned(x, y, N: tl.constexpr, SHIFT: tl.constexpr):
    tl.store(y + row_of(N), tl.load(x + row_of(N)) + SHIFT)


@launches
def launch_tuned():
    tuned[(4,)](randn(4, 32), zeros(4, 32))


# Kernels whose source is wrong.


@triton.jit
def mean_square(values, N: tl.constexpr):
    squares = values * values
    return tl.sum(squares) / N


@triton.jit
def sums_in_float16(x, y, N: tl.constexpr):
    values = tl.load(x + row_of(N))
    tl.store(y + row_of(N), values * tl.rsqrt(mean_square(values, N).to(tl.float32)))


@launches
def launch_sums_in_float16():
    x = randn(8, 256, dtype=torch.float16, scale=30)
    sums_in_float16[(8,)](x, torch.empty_like(x), 256)


def sum_in_order(x, y, *sizes):
    for row in x:
        y += row


@triton.jit
@by(sum_in_order)
def long_sum_in_bfloat16(x, y, rows, N: tl.constexpr):
    total = tl.zeros((N,), tl.bfloat16)
    for row in range(rows):
        total += tl.load(x + row * N + tl.arange(0, N))
    tl.store(y + tl.arange(0, N), total)


@launches
def launch_long_sum_in_bfloat16():
    x = torch.ones(400, 16, dtype=torch.bfloat16, device=DEVICE)
    long_sum_in_bfloat16[(1,)](x, zeros(16, dtype=torch.bfloat16), 400, 16)


@triton.jit
def overflows_in_one_late_row(x, y, N: tl.constexpr):
    powers = tl.exp(tl.load(x + row_of(N)))
    tl.store(y + row_of(N), powers / tl.sum(powers))


@launches
def launch_overflows_in_one_late_row():
    x = randn(200, 32)
    for launch in range(3):
        x[123, 5] = 100 * (launch == 2)
        overflows_in_one_late_row[(200,)](x, zeros(200, 32), 32)


@triton.jit
@by(lambda x, y, n: y.copy_(x[:100]))
def writes_too_far(x, y, N: tl.constexpr):
    tl.store(y + row_of(N), tl.load(x + row_of(N)))


@launches
def launch_writes_too_far():
    writes_too_far[(4,)](randn(128), zeros(100), 32)  # a GPU's allocator leaves room for 128


@triton.jit
@by(lambda x, y, n: None)
def sums_too_far(x, y, N: tl.constexpr):
    tl.store(y + tl.program_id(0), tl.sum(tl.load(x + row_of(N))))


@launches
def launch_sums_too_far():
    sums_too_far[(4,)](randn(100), zeros(4), 32)


@triton.jit
@by(then=lambda x, y, *sizes: y.copy_(x[:32]))
def false_hint(x, y, start, N: tl.constexpr):
    start = tl.multiple_of(start, 16)
    tl.store(y + tl.arange(0, N), tl.load(x + start))


@launches
def launch_false_hint():
    false_hint[(1,)](randn(64), zeros(32), 3, 32)


# Kernels that are compiled wrongly.


@triton.jit
@by(then=lambda x, y, n: y.zero_())
def returns_zeros(x, y, N: tl.constexpr):
    tl.store(y + row_of(N), tl.load(x + row_of(N)) + 1)


@launches
def launch_returns_zeros():
    returns_zeros[(40,)](randn(40, 64), zeros(40, 64), 64)


@triton.jit
@by(then=lambda x, n: x[-1, -1].mul_(1.01))
def wrong_in_its_last_element(x, N: tl.constexpr):
    tl.store(x + row_of(N), tl.exp(tl.load(x + row_of(N))))


@launches
def launch_wrong_in_its_last_element():
    wrong_in_its_last_element[(40,)](randn(40, 64).abs(), 64)


@triton.jit
@by(then=lambda x, n, factors=[1] * 9 + [2]: x.mul_(factors.pop()))
def wrong_only_once(x, N: tl.constexpr):
    tl.store(x + row_of(N), tl.exp(tl.load(x + row_of(N))))


@launches
def launch_wrong_only_once():
    wrong_only_once[(4,)](randn(4, 64), 64)


@triton.jit
@by(then=lambda x, total, n: total.mul_(2))
def wrong_atomics(x, total, N: tl.constexpr):
    tl.atomic_add(total + tl.arange(0, N), tl.load(x + row_of(N)))


@launches
def launch_wrong_atomics():
    wrong_atomics[(600,)](randn(600, 2048), zeros(2048), 2048)


@triton.jit
@by(then=lambda x, y, n: y.zero_())
def lacks_a_barrier(x, y, N: tl.constexpr):
    tl.store(y + tl.arange(0, N), tl.load(x + tl.arange(0, N)))
    tl.store(y + N + tl.arange(0, N), tl.load(y + N - 1 - tl.arange(0, N)))


@launches
def launch_lacks_a_barrier():
    lacks_a_barrier[(1,)](randn(64), zeros(128), 64)


@triton.jit
@by(then=lambda x, y, *sizes: y.add_(5))
def sums_undefined_lanes(x, y, n, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N), tl.arange(0, N) < n)
    tl.store(y, tl.sum(values))


@launches
def launch_sums_undefined_lanes():
    sums_undefined_lanes[(1,)](randn(20), zeros(1), 20, 32)


# Kernels that cannot be judged.


@triton.jit
@by(lambda x, y, n: y.copy_(x))
def has_assembly(x, y, N: tl.constexpr):
    move: tl.constexpr = "v_mov_b32 $0, $1" if IS_AMD else "mov.b32 $0, $1;"
    registers: tl.constexpr = "=v,v" if IS_AMD else "=r,r"
    tl.store(
        y + row_of(N),
        tl.inline_asm_elementwise(move, registers, [tl.load(x + row_of(N))], tl.float32, True, 1),
    )


IS_AMD = tl.constexpr(bool(torch.version.hip))


@launches
def launch_has_assembly():
    has_assembly[(2,)](randn(64), zeros(64), 32)


@triton.jit
def follows_a_table(table, y, N: tl.constexpr):
    tl.store(y + row_of(N), tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + row_of(N)))


@launches
def launch_follows_a_table():
    x = randn(64)
    follows_a_table[(2,)](torch.tensor([x.data_ptr()], device=DEVICE), zeros(64), 32)


@triton.jit
@by(then=lambda counter, y: y.copy_(y.flip(0)))  # as another order would
def takes_tickets(counter, y):
    tl.store(y + tl.atomic_add(counter, 1), tl.program_id(0))


@launches
def launch_takes_tickets():
    takes_tickets[(40,)](zeros(1, dtype=torch.int32), zeros(40, dtype=torch.int32))


@triton.jit
def all_write_one_place(x, y):
    tl.store(y, tl.load(x + tl.program_id(0)))


@launches
def launch_all_write_one_place():
    all_write_one_place[(100,)](randn(100), zeros(1))


@triton.jit
def outlives_the_interpreter(x, N: tl.constexpr):
    tl.store(x + row_of(N), tl.load(x + row_of(N)) + 1)


@launches
def launch_outlives_the_interpreter():
    (interpreter,) = (one for one in gc.get_objects() if type(one) is InterpreterProcess)
    interpreter.start()
    os.kill(interpreter._process.pid, signal.SIGTERM)
    interpreter._process.wait()
    outlives_the_interpreter[(2,)](zeros(64), 32)


if __name__ == "__main__":
    torch.manual_seed(0)
    TRITONS_RUN, type(row_of).run = type(row_of).run, run_as_registered
    with recording(RecorderOptions(JOURNALS)):
        for name in NAMES or LAUNCHES:
            if name != "block_pointers" or "create_make_block_ptr" in dir(triton._C.libtriton.ir.builder):
                LAUNCHES[name]()
