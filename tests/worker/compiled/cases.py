"""Runs in a worker, under the recorder: small programs with compiled functions, some with a planted fault.

Each case compiles one function, which is named as the case is. Few use inductor, since that takes seconds.
"""

import collections
import contextlib
import io
import random
import shutil
import tempfile
import threading
import traceback
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rocmlab.ops.core.budget import Unjudged
from rocmlab.worker.compiled import kept_inputs, shadows
from rocmlab.worker.compiled.region_call import RegionCall
from rocmlab.worker.recorder.judged_work import own_work

calls_of_global = 0


def altered(change):
    """A backend whose graph's outputs pass through `change(outputs, inputs)`."""
    return lambda graph, examples: lambda *inputs: change(list(graph(*inputs)), inputs)


def first_output(change):
    return altered(lambda outputs, inputs: [change(outputs[0]), *outputs[1:]])


def altered_gradients(change):
    def compile_backward(graph, examples):
        return make_boxed_func(lambda *inputs: [g if g is None else change(g) for g in graph(*inputs)])

    return aot_autograd(
        fw_compiler=lambda graph, examples: make_boxed_func(graph), bw_compiler=compile_backward
    )


def as_if_fused(graph, examples):
    """A healthy backend that rounds otherwise: it computes in the next wider dtype."""
    wider = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}

    def run(*inputs):
        outputs = graph(*(x.to(wider.get(x.dtype, x.dtype)) for x in inputs))
        return [y.to(inputs[0].dtype) if y.is_floating_point() else y for y in outputs]

    return run


def compiled(name, function, backend="aot_eager", **settings):
    function.__qualname__ = name
    return torch.compile(function, backend=backend, **settings)


def named(name, module):
    module.__class__ = type(name, (type(module),), {})
    return module


def with_one(value):
    def change(tensor):
        tensor = tensor.clone()
        tensor.view(-1)[7] = value
        return tensor

    return change


def wrong_numbers():
    x = torch.randn(64, 256)
    compiled("one_element", lambda x: (x @ x.T).tanh(), first_output(with_one(0.5)))(x)
    compiled("one_in_ten_thousand", lambda x: x.exp().sum(1), first_output(lambda y: y * 1.0001))(x)
    compiled("three_percent_in_bfloat16", lambda x: F.silu(x @ x.T / 16), first_output(lambda y: y * 1.03))(
        x.bfloat16()
    )
    compiled("a_nan", lambda x: x.sin() + 1, first_output(with_one(torch.nan)))(x)
    compiled("a_lost_nan", lambda x: x.sqrt() * 2, first_output(torch.nan_to_num))(x)
    compiled("sign_of_infinity", lambda x: (x * 0).abs().log(), first_output(torch.neg))(x)
    compiled("sign_of_zero", lambda x: -(x * 0).abs(), first_output(torch.abs))(x)
    cancels = altered(lambda outputs, inputs: [1 - inputs[0].sigmoid()])
    compiled("loses_digits", lambda x: (-x).sigmoid(), cancels)(torch.tensor([0.0] * 3 + [14.0, 15.0] * 6))
    compiled("whole_number", lambda n: n // 3, first_output(with_one(9)))(torch.arange(12))
    compiled("truth_value", lambda x: x.abs() >= 0, first_output(with_one(False)))(x)
    compiled("first_of_equals", lambda x: x.argmax(1), first_output(lambda y: y + 1))(torch.ones(3, 4))
    compiled("dtype", lambda x: x.half() * 2, first_output(torch.Tensor.float))(x)
    compiled("shape", lambda x: x.sum(0, keepdim=True), first_output(torch.squeeze))(x)

    def masked(x):
        return (x * 0.3).masked_fill(torch.ones_like(x).triu(1).bool(), torch.finfo(x.dtype).min) + x.cos()

    compiled("beside_a_mask", masked, first_output(lambda y: y + torch.eye(*y.shape) / 100))(x)
    compiled("beside_steps", lambda x: (x * 3.3).floor(), first_output(with_one(99)))(x.half())


def wrong_casts():
    def without_casts(graph, examples):
        return lambda x: (x * 3,)

    compiled("cast_left_out", lambda x: x.bfloat16().float() * 3, without_casts)(torch.randn(256))
    compiled("cast_kept", lambda x: x.bfloat16().float() * 3)(torch.randn(256))
    compiled("more_digits", lambda x: (x.bfloat16() * 3).float(), without_casts)(torch.randn(256))


def wrong_effects():
    def overwrite(outputs, inputs):
        inputs[0].add_(1)
        return outputs

    def on_copies(graph, examples):
        return lambda *inputs: graph(*(x.clone() for x in inputs))

    compiled("overwrites_input", lambda x: x * 2, altered(overwrite))(torch.randn(4))
    compiled("forgets_input", lambda cache, x: cache[1].copy_(x).sum(), on_copies)(
        torch.zeros(3, 4), torch.ones(4)
    )
    torch.compile(named("forgets_statistics", nn.BatchNorm1d(4)), backend=on_copies)(torch.randn(8, 4))
    compiled("is_no_copy", lambda x: x.clone(), altered(lambda outputs, inputs: inputs))(torch.randn(4))
    compiled("is_no_view", lambda x: x[1:], first_output(torch.clone))(torch.randn(4))
    compiled("is_detached", lambda x: x * 3, first_output(torch.detach))(torch.randn(4, requires_grad=True))
    kept = []
    compiled("appended", lambda x: kept.append(x.cos()), first_output(torch.neg))(torch.randn(4))
    off_by_one = altered(lambda outputs, inputs: [y + 1 if type(y) is int else y for y in outputs])
    compiled("size", lambda x: (x + 1, x.shape[0] * 2), off_by_one, dynamic=True)(torch.randn(5))


def wrong_later():
    function = compiled(
        "second_size", lambda x: x.sum(), first_output(lambda y: y - (y > 4) * 1.0), dynamic=True
    )
    function(torch.ones(4)), function(torch.ones(5))

    settings = {"scale": 2.0}

    @torch.compiler.assume_constant_result
    def scale():
        return settings["scale"]

    function = compiled("stale_guard", lambda x: x * scale())
    for settings["scale"] in (2.0, 2.0, 3.0):
        function(torch.ones(4))

    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    compiled("after_a_break", broken, first_output(lambda y: y + (y > 0.5) * 1.0))(torch.zeros(3))


def wrong_gradients():
    larger = altered_gradients(lambda gradient: gradient * 1.01)
    x = torch.randn(8, 8, requires_grad=True)
    compiled("gradient", lambda x: x.sin(), larger)(x).sum().backward()
    first, second = compiled("gradient_of_views", lambda x: (x * x).chunk(2), larger)(x)
    (first * second).sum().backward()
    layer = torch.compile(named("gradient_of_weight", nn.Linear(8, 8)), backend=larger)
    layer(layer(layer(x.detach()))).sum().backward()


def gradients_of_results():
    def across_a_break(x):
        inner = x.exp()
        total = (inner * x).sum()
        torch._dynamo.graph_break()
        inner.register_hook(lambda gradient: None if gradient is None else gradient / 2)
        return total

    x = torch.randn(4, requires_grad=True)
    compiled("hook_across_a_break", across_a_break)(x).backward()
    inner, total = compiled("retained", lambda x: ((y := x.exp()), y.sum()))(x)
    inner.retain_grad(), total.backward()
    first, second = compiled("hook_on_a_last_result", lambda x: (x.exp(), x.sin()))(x)
    first.register_hook(lambda gradient: gradient / 2)
    (first * second).sum().backward()


def rounding_is_no_fault():
    for dtype in (torch.float32, torch.bfloat16):
        x, w = torch.randn(512, 64, dtype=dtype), torch.randn(64, 64, dtype=dtype)

        def steps(x, w):
            y = (x @ w) * 0.3
            return (
                y.argmax(1),
                y.topk(3).indices,
                y.sort().indices,
                y.floor(),
                y.long(),
                y > 0.1,
                y.softmax(1),
            )

        compiled("steps_and_ties", steps, as_if_fused)(x, w)
    compiled("a_few_signs", lambda x: x.abs() * 0, first_output(with_one(-0.0)))(x)
    compiled("overflows_eagerly", lambda x: x * x / x, as_if_fused)(torch.full((4,), 300.0).half())
    compiled("unwritten", lambda x: x.new_empty(9), first_output(lambda y: y.fill_(3)))(x)
    compiled("in_float64", lambda x: x.sum(0), altered(lambda _, xs: [xs[0].flip(0).sum(0)]))(x.double() / 3)


def side_effects_happen_once():
    class Counting(nn.Module):
        made = 0

        def __init__(self):
            super().__init__()
            self.norm, self.calls, self.outputs = nn.BatchNorm1d(4), 0, collections.deque()

        def forward(self, x, log, cache):
            global calls_of_global
            calls_of_global += 1
            self.calls += 1
            log["sums"].append(x.sum())
            cache[1] += 1
            if not torch.compiler.is_dynamo_compiling():
                print("uncompiled")
                warnings.warn("uncompiled", stacklevel=1)
            self.outputs.append(self.norm(x) * random.uniform(1, 2))
            return self.outputs[-1]

    def run(make):
        torch.manual_seed(0), random.seed(0)
        model, log, cache, hooked = Counting(), {"sums": []}, torch.zeros(2), []
        x, function, before = torch.randn(8, 4, requires_grad=True), make(model), calls_of_global
        for tensor in (x, model.norm.weight):
            tensor.register_hook(lambda gradient: hooked.append(1))
        for _ in range(2):
            function(x, log, cache).pow(3).sum().backward()
        counts = model.calls, len(model.outputs), len(log["sums"]), len(hooked), calls_of_global - before
        return (
            counts,
            cache,
            x.grad,
            model.norm.weight.grad,
            model.state_dict(),
            torch.rand(1),
            random.random(),
        )

    with warnings.catch_warnings(record=True) as warned, contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("always")
        got = run(lambda model: torch.compile(named("side_effects", model), backend="aot_eager"))
        assert not printed.getvalue() and "uncompiled" not in str([w.message for w in warned])
        torch.testing.assert_close(got, run(lambda model: model))

    def prints(x):
        print("once")
        return x.sin()

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        compiled("prints", prints)(torch.ones(3))
    assert printed.getvalue() == "once\n"
    numbers = iter([1, 2, 3])
    compiled("iterates", lambda x, numbers: x * 2, "eager")(torch.ones(3), numbers)
    assert list(numbers) == [1, 2, 3]


def custom_operators():
    calls, path = [], Path(tempfile.mkdtemp(), "log")

    @torch.library.custom_op("compiled_cases::logged", mutates_args=())
    def logged(x: torch.Tensor, writes: bool) -> torch.Tensor:
        calls.append(1)
        if writes:
            with path.open("a") as log:
                log.write("once")
        return x * 2

    logged.register_fake(lambda x, writes: torch.empty_like(x))
    with own_work():  # the recorder's judge of a custom operator calls it too
        x = torch.randn(5)
        for writes in (False, True):
            call = RegionCall(lambda x, writes: logged(x.sin(), writes), (x, writes))
            effects = call.effects(call.function(x, writes))
            try:
                assert all(check.passed for check in call.check_forward(effects)) and not writes
            except Unjudged as reason:
                assert writes and "writes a file" in str(reason)
    assert (len(calls), path.read_text()) == (2, "once")
    shutil.rmtree(path.parent)
    compiled("custom_operator", lambda x: torch.ops.compiled_cases.logged(x.sin(), False))(x)


def little_memory():
    def chain(x, weight):
        for _ in range(6):
            x = (x @ weight).tanh()
        return x

    x, weight = torch.randn(256, 64).bfloat16().requires_grad_(), (torch.randn(64, 64) / 8).bfloat16()
    with mock.patch.object(kept_inputs, "MOST_KEPT", 0):  # so that no input is copied
        for name, room in {"fits_in_float32": 800_000, "does_not_fit": 10_000}.items():
            with mock.patch.object(shadows, "spare_bytes", lambda device, room=room: room):
                function = compiled(name, types.FunctionType(chain.__code__.replace(), globals()))
                function(x, weight).sum().backward()
        compiled("large_cache", lambda cache: cache.add_(1) * 2)(cache := torch.zeros(4))
    assert cache.tolist() == [1] * 4


def ways_to_call():
    x = torch.randn(4, 8, requires_grad=True)

    def mlp(name):
        return named(name, nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.LayerNorm(8)))

    with torch.autocast(x.device.type, torch.bfloat16):
        y = torch.compile(mlp("autocast"), backend="aot_eager")(x)
    y.float().pow(3).sum().backward()
    with torch.inference_mode():
        compiled("inference", lambda x, cache: F.linear(x, cache.mul_(2)))(x, torch.randn(3, 8))
    inner = compiled("inner", lambda x: x.exp(), fullgraph=True)
    compiled("nested", lambda x: inner(x) + torch.compiler.is_compiling())(x).sum().backward()
    layer = mlp("checkpoint_inside")
    compiled("checkpoint_inside", lambda x: checkpoint(layer, x, use_reentrant=False))(x).pow(
        3
    ).sum().backward()
    outside = torch.compile(mlp("checkpoint_outside"), backend="aot_eager")
    checkpoint(outside, x, use_reentrant=False).pow(3).sum().backward()
    compiled("overwrites_with_grad", lambda y: y.mul_(3).sin())(y := x * 2).add(y).sum().backward()
    compiled("aliased", lambda a, b: a.add_(1) * b)((base := torch.randn(6))[:4], base[2:])
    compiled("complex", lambda x: torch.view_as_real(torch.fft.rfft(x).conj() * 1j))(x).pow(
        3
    ).sum().backward()
    compiled("bits", lambda x: (x * 0.3).view(torch.int32) >> 23)(x.detach())
    compiled("branches", lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))(x.detach())

    per_row = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))
    compiled("transforms", lambda x: per_row(x))(x * 2).pow(3).sum().backward()

    def loss_near_its_bounds(x):  # a probability that a rounding took beyond 1 would end a GPU's process
        return (
            F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)) + x[(x.sigmoid() * 63.9999).long()].sum()
        )

    compiled("near_bounds", loss_near_its_bounds, first_output(torch.neg))(torch.linspace(10, 17, 64))

    def hooks_its_input(x):
        x.register_hook(lambda gradient: gradient * 3)
        return x * 2

    compiled("hooks_its_input", hooks_its_input)(x * 1).sum().backward()

    def train(x):
        (x.sin() * x).sum().backward()

    compiled("calls_backward", train)(x)

    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient / 2)

    halved = Halved.apply
    compiled("own_gradient", lambda x: halved(x) + x.sin())(x).sum().backward()

    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    block = named("compiled_in_place", Block(8, 8))
    block.compile(backend="aot_eager")
    block(x).sum().backward()
    (thread := threading.Thread(target=compiled("in_a_thread", lambda x: x.erf()), args=(x,))).start()
    thread.join()


def random_numbers():
    x = torch.randn(64, 32, requires_grad=True)
    compiled("same_draws", lambda x: F.dropout(x.sin(), 0.25))(x).sum().backward()
    other = first_output(lambda y: torch.rand_like(y))
    compiled("other_draws", lambda x: x * torch.poisson(x.abs()), other)(x.detach())
    compiled("beside_draws", lambda x: (x.cos(), x + torch.rand_like(x)), first_output(torch.neg))(x.detach())


def with_inductor():
    def noisy(x):
        return F.dropout(F.dropout(x.t(), 0.25).sin(), 0.5)

    x = torch.randn(64, 32, requires_grad=True)
    compiled("inductors_dropout", noisy, "inductor")(x).sum().backward()
    draws = compiled(
        "inductors_draws",
        lambda x: (
            x * torch.rand_like(x)
            + torch.randn(32, device=x.device) * torch.randint(2, 9, (32,), device=x.device)
        ),
        "inductor",
    )
    draws(x.detach())

    def pooled(x):  # as in EfficientNet; inductor's gradient is wrong in torch 2.11 and 2.13 (pytorch#198119)
        return F.avg_pool2d(x, 8, ceil_mode=True).sum()

    image = torch.ones(1, 2, 7, 7, requires_grad=True)
    functions = pooled, compiled("overhanging_window", pooled, "inductor")
    eager, inductors = (torch.autograd.grad(function(image), image)[0] for function in functions)
    print("the pooling's gradient is", "right" if torch.allclose(eager, inductors) else "wrong")

    def spoilt(graph, examples):
        run = torch._inductor.compile(graph, examples)
        return lambda *inputs: [y * 1.01 for y in run(*inputs)]

    compiled("wrong_with_dropout", lambda x: noisy(x), spoilt)(x)


EARLIER = {}


def before_watching(device):
    x = torch.randn(4, device=device)
    EARLIER["run"] = compiled("run_earlier", lambda x: x.tan(), first_output(torch.neg))
    EARLIER["run"](x)
    EARLIER["wrapped"] = compiled("wrapped_earlier", lambda x: x.atan(), first_output(torch.neg))
    EARLIER["x"] = x


def compiled_earlier():
    for name in ("run", "wrapped"):
        EARLIER[name](EARLIER["x"])


def run(device):
    """Run every case, and print those that raise."""
    groups = [wrong_numbers, wrong_casts, wrong_effects, wrong_later, wrong_gradients, rounding_is_no_fault]
    groups += [side_effects_happen_once, ways_to_call, random_numbers, with_inductor]
    groups += [custom_operators, little_memory, gradients_of_results]
    compiled_earlier()
    torch.set_default_device(None if device == "cpu" else device)
    try:
        for group in groups:
            try:
                group()
            except Exception:
                print(f"RAISED in {group.__name__}\n{traceback.format_exc()}")
    finally:
        torch.set_default_device(None)
