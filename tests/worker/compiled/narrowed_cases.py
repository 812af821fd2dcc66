"""Programs with a fault planted in one stage of torch.compile. `main` narrows each down, in a fork.

Inductor is given only matrix products, for which it builds no kernel. A line that a fault needs says so.
"""

import binascii
import inspect
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.compile_fx
from torch._inductor import decomposition, lowering
from torch._inductor.fx_passes import post_grad
from torch.utils.checkpoint import checkpoint

aten = torch.ops.aten
DEVICE = sys.argv[2]


def square(**options):
    return torch.randn(6, 6, device=DEVICE, **options)


def replacing(old, new):
    """Return a backend that compiles one function as another."""

    def backend(module, inputs):
        for node in module.graph.nodes:
            node.target = new if node.target is old else node.target
        module.recompile()
        return module

    return backend


def plant_in_aot_autograd(old, new):
    mode = torch._subclasses.functional_tensor.FunctionalTensorMode
    usual = mode.__torch_dispatch__
    mode.__torch_dispatch__ = lambda self, op, *rest: usual(self, new if op is old else op, *rest)


def in_a_lowering():
    usual = lowering.lowerings[aten.bmm.default]
    lowering.lowerings[aten.bmm.default] = lambda left, right: usual(right, left)

    def function(x, y):
        z = x @ y
        z = torch.bmm(z[None].expand(2, 6, 6), y[None].expand(2, 6, 6))  # in_a_lowering
        return z[0] @ x

    torch.compile(function)(square(), square())


def in_a_pass_that_runs_twice():
    def swap_factors(graph):
        for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
            node.args = tuple(sorted(node.args, key=str, reverse=True))

    post_grad.remove_noop_ops = swap_factors

    def function(x, y):
        return torch.bmm(x, y)  # in_a_pass_that_runs_twice

    torch.compile(function)(*torch.randn(2, 2, 6, 6, device=DEVICE))


def in_a_decomposition_of_the_backward_pass():
    decomposition.decompositions[aten.tanh_backward.default] = lambda grad, y: grad * (1 - y)

    def activation(x):
        return x.tanh()  # in_a_decomposition_of_the_backward_pass

    def function(x):
        for _ in range(10):
            x = x.sin() + 1
        return activation(x).exp()

    torch.compile(function, backend="aot_eager_decomp_partition")(square(requires_grad=True)).sum().backward()


def in_aot_autograd_after_a_break_under_autocast():
    plant_in_aot_autograd(aten.cos.default, aten.sin.default)

    def function(x, scale):
        x = x.exp()
        torch._dynamo.graph_break()
        with torch.autocast(x.device.type, torch.bfloat16):
            y = (x @ x.T).view(x.shape[0] ** 2) * scale
            return y.cos() + 1  # in_aot_autograd_after_a_break_under_autocast

    torch.compile(function, backend="aot_eager", dynamic=True)(square(), 0.25)


def in_writes_to_inputs_that_share_memory():
    plant_in_aot_autograd(aten.mul_.Tensor, aten.add_.Tensor)

    def function(whole, part):
        whole.sin_()
        part.mul_(3)  # in_writes_to_inputs_that_share_memory
        return whole.sum()

    whole = square()
    torch.compile(function, backend="aot_eager")(whole, whole[1:, ::2])


def in_a_copy_that_shares_memory():
    decomposition.decompositions[aten.repeat.default] = lambda x, repeats: x.view(x.shape)

    def function(x):
        return x.repeat(1, 1), x.sin()  # in_a_copy_that_shares_memory

    torch.compile(function, backend="aot_eager_decomp_partition")(square())


def inside_vmap():
    plant_in_aot_autograd(aten.cos.default, aten.sin.default)

    def function(x, weight):
        y = x.exp() + 1
        return torch.vmap(lambda row: (row * weight).cos())(y) * 2  # inside_vmap

    torch.compile(function, backend="aot_eager")(square(), square(requires_grad=True))


def only_with_the_real_values():
    decomposition.decompositions[aten.nan_to_num.default] = lambda x: x.where(x != 0.75, 0)

    def function(x):
        return x.nan_to_num() + 1  # only_with_the_real_values

    torch.compile(function, backend="aot_eager_decomp_partition")(square().fill_diagonal_(0.75))


def inside_a_checkpoint():
    plant_in_aot_autograd(aten.cos.default, aten.sin.default)

    def function(x):
        y = x.exp()
        z = checkpoint(lambda y: y.cos(), y, use_reentrant=False)  # inside_a_checkpoint
        return z + 1

    torch.compile(function, backend="aot_eager")(square(requires_grad=True))


def in_dynamo_with_no_tensor():
    torch.compiler.substitute_in_graph(binascii.crc_hqx, skip_signature_check=True)(lambda data, value: value)

    def function(x, count):
        y = x.sin()
        total = binascii.crc_hqx(b"abc", count)  # in_dynamo_with_no_tensor
        return y + 1, total

    torch.compile(function, backend="eager")(square(), 7)


class Settings:
    scale = 2.0


@torch._dynamo.assume_constant_result
def scale():
    return Settings.scale


def in_a_guard():
    @torch.compile(backend="eager")
    def function(x):
        y = x.sin()
        return y * scale()  # in_a_guard

    function(square())
    Settings.scale = 3.0
    function(square())


def in_the_cache():
    def earlier(x):
        return torch.bmm(x, x.mT)

    def function(x):
        return torch.bmm(x, x.mT)

    usual = lowering.lowerings[aten.bmm.default]
    with mock.patch.dict(lowering.lowerings, {aten.bmm.default: lambda left, right: usual(right, left)}):
        torch.compile(earlier)(torch.randn(2, 6, 6, device=DEVICE))
    torch.compile(function)(torch.randn(2, 6, 6, device=DEVICE))


def in_the_programs_backend():
    def function(x):
        y = torch.cos(x.exp())  # in_the_programs_backend
        return y + 1, torch.rand_like(y)

    torch.compile(function, backend=replacing(torch.cos, torch.sin))(square())


def out_of_time():
    in_the_programs_backend()


def narrow(case, folder):
    from rocmlab.worker import start_recorder

    folder.mkdir()
    lines, first = inspect.getsourcelines(case)
    label = "function" + "".join(
        f" from line {n}" for n, line in enumerate(lines, first) if "_break()" in line and "def" not in line
    )
    seconds = 0 if case is out_of_time else 600
    order = {
        "folder": str(folder),
        "label": label,
        "backward": "backward" in case.__name__,
        "seconds": seconds,
    }
    start_recorder.main({"folder": str(folder), "tensors": str(folder), "narrowing": order}, True)
    torch.manual_seed(0)
    case()


def main(folder, _, *names):
    for name in names:
        if not os.fork():
            try:
                narrow(globals()[name], Path(folder, name))
            except Exception:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
