"""The recorder. `watched` runs a block of code in a worker; recorded.py has the names that it sees."""

import subprocess
import sys

import pytest

import rocmlab
from tests.ops.planting import around_kernel
from tests.target import TYPE

pytestmark = pytest.mark.on_device

CONTEXTS = {
    "plain": "torch.enable_grad()",
    "inference": "torch.inference_mode()",
    "autocast": f"torch.autocast({TYPE!r}, torch.bfloat16)",
}


def test_a_nan_in_the_500th_call_of_a_judged_shape(watched):
    when = "calls[0] >= 500 and x.dtype == torch.float32"
    work = """
        for count in range(1, 521):
            if model(ones(2, 8)).isnan().any():
                spoilt.append(count)
    """
    fault = around_kernel("gelu.default", "y[0, 0] = float('nan')", when)
    seen = watched(work, fault, before="model, spoilt = mlp(), []", after="print('first', spoilt[0])")
    culprit = seen.culprit
    assert (seen.outcome, culprit.op, culprit.site.module) == ("kernel", "aten.gelu.default", "1.1")
    assert f"first {culprit.repeat}" in watched.printed.splitlines()
    assert culprit.repeat > 400 and len(culprit.growth.history) > 8


@pytest.mark.parametrize("start", ["work()", "in_a_thread(work)"], ids=["main", "thread"])
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_wrong_product_is_seen_however_the_model_is_called(watched, start, context):
    work = f"""
        def work():
            with {CONTEXTS[context]}:
                model(randn(4, 8))
        {start}
    """
    fault = around_kernel("addmm.default", "y.mul_(1.25)", "y.shape[1] == 2")
    culprit = watched(work, fault, before="model = mlp()").culprit
    assert (culprit.op, culprit.site.module, culprit.site.kind) == ("matmul", "2", "Linear")
    assert culprit.result.case["dtype"] == ("bfloat16" if context == "autocast" else "float32")


@pytest.mark.quick
def test_a_backward_call_has_the_place_of_its_forward_call(watched):
    work = """
        x = randn(4, 8)
        y = model(x)
        y.sum().backward()
    """
    culprit = watched(work, around_kernel("gelu_backward.default", "y.neg_()"), "model = mlp()").culprit
    assert (culprit.backward, culprit.site.module, culprit.site.line) == (True, "1.1", "work.py:2")


@pytest.mark.parametrize("place", ["y[0, 0]", "y[-1, -1]", "y[777, 333]"])
def test_one_huge_element_of_a_large_output_is_found(watched, place):
    assert (
        watched("F.gelu(randn(2048, 1024))", around_kernel("gelu.default", f"{place} = 1e4")).outcome
        == "kernel"
    )


def test_an_in_place_call_is_judged_on_what_it_was_given(watched):
    seen = watched("randn(64).sin_()", around_kernel("sin_.default", "y.add_(0.01)"))
    assert seen.culprit.op == "aten.sin_.default"


NO_FAULTS = {
    "scaler": f"""
        model, scaler = mlp(), torch.amp.GradScaler({TYPE!r}, init_scale=2.0**20)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(12):
            with torch.autocast({TYPE!r}, torch.float16):
                loss = model(randn(4, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert 1 < scaler.get_scale() < 2**20
    """,
    "attention": """
        x = randn(2, 2, 8, 8, requires_grad=True)
        mask = full((8, 8), -torch.inf).triu(1)
        by_hand = (x @ x.mT + mask).softmax(-1) @ x
        (by_hand + F.scaled_dot_product_attention(x, x, x, mask)).sum().backward()
    """,
    "log0": """
        distance = arange(8)  # T5's relative buckets
        torch.where(distance < 4, distance, (distance.float() / 4).log().long() + 4)
    """,
    "mask": "randn(4, 4).masked_fill(eye(4).bool(), -torch.inf).softmax(1)",
    "mask overflow": "(full((4, 4), torch.finfo(torch.half).min).half().triu(1) - 100).softmax(1)",
    "cleaned": "(eye(4) / eye(4)).nan_to_num()",
    "sigmoid": "1 / (1 + full((4,), 100.0).exp())",
    "alias": "(x := randn(4, 4)).mul_(x) + torch.addmm(x, x.sin(), x.cos(), out=x)",
    "no elements": "randn(0, 2, 2) @ rand(0, 2, 2)",
    "empty": "empty(4096).normal_().add_(1)",
    "random": "F.dropout(rand(64, 64)) + randint(3, 9, (64, 64))",
}


@pytest.mark.parametrize("name", NO_FAULTS)
def test_what_is_no_fault(watched, name):
    seen = watched(NO_FAULTS[name])
    assert seen.outcome == "healthy", seen
    assert seen.coverage["floating_judged"] and not any(result.is_own_error for result in seen.run.results)


@pytest.mark.parametrize(
    ("work", "outcome", "how", "op"),
    [
        ("(full((4,), 300.0).half() ** 2).rsqrt()", "overflow", "overflow", "pow.Tensor_Scalar"),
        ("(-ones(4)).sqrt().sum()", "overflow", "mathematics", "sqrt.default"),
        ("tensor([1, float('nan')]).exp().sum()", "script", "given", "exp.default"),
    ],
    ids=["overflow", "mathematics", "given"],
)
def test_a_nan_of_a_right_kernel(watched, work, outcome, how, op):
    seen = watched(work)
    assert (seen.outcome, seen.culprit.how, seen.culprit.op) == (outcome, how, f"aten.{op}")


@pytest.mark.quick
def test_growth_over_steps_is_shown(watched):
    growth = watched("x = ones(4).half()\nfor _ in range(6): x = x * 10").culprit.growth
    assert (growth.history, growth.true, growth.limit) == ((10, 100, 1000, 10_000), 100_000, 65504)


def test_the_program_computes_the_same_when_watched(watched):
    before = """
        import warnings
        def work():
            torch.manual_seed(1)
            layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(), nn.Flatten()
            model = nn.Sequential(*layers).to(DEVICE)
            optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
            with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                for _ in range(3):
                    model(randn(2, 3, 8, 8)).square().mean().backward()
                    optimizer.step()
            chance = torch.get_rng_state() if DEVICE == "cpu" else torch.cuda.get_rng_state()
            return [*model.state_dict().values(), chance]
        unwatched = work()
    """
    work = """
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            state = work()
    """
    after = "assert all(map(torch.equal, unwatched, state)) and not said, [str(warning) for warning in said]"
    coverage = watched(work, before=before, after=after).coverage
    assert coverage["floating_judged"] == coverage["floating"], coverage


@pytest.mark.needs("eig")
@pytest.mark.parametrize("context", ["plain", "inference"])
def test_solvers_compute_no_vectors_that_they_would_not_unwatched(watched, context):
    before = f"""
        a = randn(40, 40)
        def work():
            with {CONTEXTS[context]}:
                return torch.linalg.eigvals(a), torch.linalg.eigvalsh(a, "U"), torch.linalg.svdvals(a)
        unwatched = work()
    """
    seen = watched("got = work()", before=before, after="assert all(map(torch.equal, unwatched, got))")
    assert "aten._linalg_eigvals.default" in [time.op for time in seen.call_summary.times]
    before, after = "leaf = eye(3, requires_grad=True)", "assert leaf.grad.equal(eye(3)), leaf.grad"
    watched("torch.linalg.svdvals(leaf).sum().backward()", before=before, after=after)


@pytest.mark.parametrize(("dtype", "size"), [("float16", 1e-6), ("bfloat16", 1e-37)])
def test_underflow_is_minor_and_the_same_fault_above_it_is_not(watched, dtype, size):
    fault = around_kernel("sin.default", "y.zero_()")
    small, large = (watched(f"full((4,), {x}, dtype=torch.{dtype}).sin()", fault) for x in (size, 1e-3))
    assert (small.outcome, small.run.findings[0].impact, large.outcome) == ("healthy", "minor", "kernel")


KEEPS = """
import contextlib, gc, torch, rocmlab
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from rocmlab.worker.recorder.watcher import Watcher
from tests.ops.planting import around_kernel

def work():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.GroupNorm(2, 8), nn.MaxPool2d(2)
    layers += nn.GELU(), nn.Flatten(2), nn.Linear(1024, 512), nn.LayerNorm(512), nn.Dropout()
    model = nn.Sequential(*layers)
    x = model(torch.randn(64, 4, 66, 66))[None]
    nn.functional.scaled_dot_product_attention(x, x, x).softmax(-1).square().mean().backward()
    torch.optim.SGD(model.parameters(), foreach=True).step()
    torch.linalg.eigh(torch.eye(4)), (x * 1e30).square().sum(), x.log()
    with contextlib.suppress(RuntimeError):
        x @ x

def noting(self, traits, args, kwargs, handle=Watcher.handle):
    output = handle(self, traits, args, kwargs)
    for tensor in filter(torch.is_tensor, tree_leaves(output)):
        made.append((traits.label, StorageWeakRef(tensor.untyped_storage())))
    return output

exec(around_kernel("gelu.default", "y *= 2"))
work()
made, Watcher.handle = [], noting
gc.disable()
with rocmlab.watch() as seen:
    work()
    print(sorted({label for label, storage in made if not storage.expired()}), len(made) > 50)
print(seen.outcome)
"""


def test_no_tensor_outlives_the_programs_use_of_it(pytestconfig):
    """In a new Python, since the judge's first imports can hold frames too."""
    done = subprocess.run(
        [sys.executable, "-c", KEEPS], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["[] True", "kernel"], done.stderr


def test_a_call_that_lacks_memory_is_made_again_once_rocmlab_has_let_go(watched):
    fault = around_kernel("gelu.default", "raise torch.OutOfMemoryError('out of memory')", "calls[0] == 1")
    seen = watched("F.gelu(ones(4))", fault)
    assert (seen.outcome, seen.coverage["unjudged"]) == ("healthy", 0)


def test_a_step_that_changes_nothing_is_judged(watched):
    before = "weights, steps = [ones(4)] * 2, [zeros(4)] * 2"
    assert watched("torch._foreach_add_(weights, steps)", before=before).coverage["judged"] == 1


def test_what_was_not_judged_is_said(watched):
    seen = watched("torch.poisson(ones(4)), eye(4).to_sparse().sum()")
    assert seen.coverage["reasons"]["it draws random numbers"] == {"aten.poisson.default": 1}
    assert "not dense" in repr(seen) and seen.coverage["unjudged"] >= 2


@pytest.mark.cpu_only
def test_an_extensions_call_is_counted_only_if_it_has_tensors(watched):
    before = """
        library = torch.library.Library("extension", "DEF")
        for schema, kernel in {"version() -> int": lambda: 7, "noise() -> Tensor": lambda: ones(2)}.items():
            library.impl(library.define(schema), kernel, "CompositeExplicitAutograd")
    """
    work = """
        assert torch.ops.extension.version() == 7  # as torchaudio asks while it is imported
        torch.ops.extension.noise()
    """
    seen = watched(work, before=before, after="library._destroy()")
    assert seen.coverage["reasons"] == {
        "it takes no floating numbers that could be widened": {"extension.noise.default": 1}
    }
    assert (seen.coverage["floating"], seen.coverage["unjudged"]) == (1, 1)


def test_an_exception_passes_through_and_the_watching_ends():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    with pytest.raises(RuntimeError, match="cannot be multiplied"), rocmlab.watch() as seen:
        with pytest.raises(rocmlab.LabError, match="has not ended"):
            _ = seen.outcome
        model(torch.ones(2, 5))
    assert (seen.outcome, seen.culprit.site.module) == ("script", "0")
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_number_raised_to_a_list_of_tensors_is_judged(watched):
    seen = watched("torch._foreach_pow(0.9, [full((3,), 2.0), full((2,), 3.0)])")
    assert (seen.outcome, seen.coverage["unjudged"]) == ("healthy", 0), seen
