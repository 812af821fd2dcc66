"""The recorder, through `rocmlab.watch` in this process."""

import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rocmlab
from tests.ops.planting import around_kernel

INF = float("inf")


@contextmanager
def planted(*fault):
    exec(around_kernel(*fault), {"torch": torch})
    try:
        yield
    finally:
        torch.libraries.pop()._destroy()


def watched(work):
    torch.manual_seed(0)
    with rocmlab.watch() as seen:
        work()
    return seen


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.LayerNorm(8), nn.GELU()), nn.Linear(8, 2))


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_a_nan_in_the_500th_call_of_a_judged_shape():
    model = mlp()
    with planted("gelu.default", "y[0, 0] = float('nan')", "calls[0] >= 500 and x.dtype == torch.float32"):
        count, first = [0], []

        def work():
            for _ in range(520):
                count[0] += 1
                first.extend(count if model(torch.ones(2, 8)).isnan().any() else ())

        seen = watched(work)
    culprit = seen.culprit
    assert (seen.outcome, culprit.op, culprit.site.module) == ("kernel", "aten.gelu.default", "1.1")
    assert culprit.repeat == first[0] > 400 and len(culprit.growth.history) > 8


@pytest.mark.parametrize("start", [lambda work: work(), in_a_thread], ids=["main", "thread"])
@pytest.mark.parametrize(
    "context",
    [nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")],
    ids=["plain", "inference", "autocast"],
)
def test_a_wrong_product_is_seen_however_the_model_is_called(start, context):
    model = mlp()

    def work():
        with context():
            model(torch.randn(4, 8))

    with planted("addmm.default", "y.mul_(1.25)", "y.shape[1] == 2"):
        culprit = watched(lambda: start(work)).culprit
    assert (culprit.op, culprit.site.module, culprit.site.kind) == ("matmul", "2", "Linear")
    assert culprit.result.case["dtype"] == (
        "float32" if context in (nullcontext, torch.inference_mode) else "bfloat16"
    )


def test_a_backward_call_has_the_place_of_its_forward_call():
    model = mlp()
    with planted("gelu_backward.default", "y.neg_()"), rocmlab.watch() as seen:
        y = model(torch.randn(4, 8))
        y.sum().backward()
    line = test_a_backward_call_has_the_place_of_its_forward_call.__code__.co_firstlineno + 3
    assert (seen.culprit.backward, seen.culprit.site.module) == (True, "1.1")
    assert seen.culprit.site.line.endswith(f"test_watch.py:{line}")


@pytest.mark.parametrize("place", ["y[0, 0]", "y[-1, -1]", "y[777, 333]"])
def test_one_huge_element_of_a_large_output_is_found(place):
    with planted("gelu.default", f"{place} = 1e4"):
        assert watched(lambda: F.gelu(torch.randn(2048, 1024))).outcome == "kernel"


def test_an_in_place_call_is_judged_on_what_it_was_given():
    with planted("sin_.default", "y.add_(0.01)"):
        assert watched(lambda: torch.randn(64).sin_()).culprit.op == "aten.sin_.default"


def scaled_steps():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(12):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(4, 8)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert 1 < scaler.get_scale() < 2**20


def masked_attention():
    x = torch.randn(2, 2, 8, 8, requires_grad=True)
    mask = torch.full((8, 8), -INF).triu(1)
    by_hand = (x @ x.mT + mask).softmax(-1) @ x
    (by_hand + F.scaled_dot_product_attention(x, x, x, mask)).sum().backward()


def relative_buckets():  # as T5 does
    distance = torch.arange(8)
    return torch.where(distance < 4, distance, (distance.float() / 4).log().long() + 4)


@pytest.mark.parametrize(
    "work",
    [
        scaled_steps,
        masked_attention,
        relative_buckets,
        lambda: torch.randn(4, 4).masked_fill(torch.eye(4).bool(), -INF).softmax(1),
        lambda: (torch.full((4, 4), torch.finfo(torch.half).min).half().triu(1) - 100).softmax(1),
        lambda: (torch.eye(4) / torch.eye(4)).nan_to_num(),
        lambda: 1 / (1 + torch.full((4,), 100.0).exp()),
        lambda: (x := torch.randn(4, 4)).mul_(x) + torch.addmm(x, x.sin(), x.cos(), out=x),
        lambda: torch.randn(0, 2, 2) @ torch.rand(0, 2, 2),
        lambda: torch.empty(4096).normal_().add_(1),
        lambda: F.dropout(torch.rand(64, 64)) + torch.randint(3, 9, (64, 64)),
    ],
    ids=[
        "scaler",
        "attention",
        "log0",
        "mask",
        "mask overflow",
        "cleaned",
        "sigmoid",
        "alias",
        "no elements",
        "empty",
        "random",
    ],
)
def test_what_is_no_fault(work):
    seen = watched(work)
    assert seen.outcome == "healthy", seen
    assert seen.coverage["floating_judged"] and not any(result.is_own_error for result in seen.run.results)


@pytest.mark.parametrize(
    ("work", "outcome", "how", "op"),
    [
        (lambda: (torch.full((4,), 300.0).half() ** 2).rsqrt(), "overflow", "overflow", "pow.Tensor_Scalar"),
        (lambda: (-torch.ones(4)).sqrt().sum(), "overflow", "mathematics", "sqrt.default"),
        (lambda: torch.tensor([1, float("nan")]).exp().sum(), "script", "given", "exp.default"),
    ],
)
def test_a_nan_of_a_right_kernel(work, outcome, how, op):
    seen = watched(work)
    assert (seen.outcome, seen.culprit.how, seen.culprit.op) == (outcome, how, f"aten.{op}")


def test_growth_over_steps_is_shown():
    def work():
        x = torch.ones(4).half()
        for _ in range(6):
            x = x * 10

    growth = watched(work).culprit.growth
    assert (growth.history, growth.true, growth.limit) == ((10, 100, 1000, 10_000), 100_000, 65504)


@pytest.mark.filterwarnings("error")
def test_the_program_computes_the_same_when_watched():
    def work():
        torch.manual_seed(1)
        model = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(), nn.Flatten()
        )
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(3):
            model(torch.randn(2, 3, 8, 8)).square().mean().backward()
            optimizer.step()
        states.append([*model.state_dict().values(), torch.get_rng_state()])

    states = []
    work()
    coverage = watched(work).coverage
    assert all(map(torch.equal, *states)) and coverage["floating_judged"] == coverage["floating"]


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
def test_solvers_compute_no_vectors_that_they_would_not_unwatched(context):
    def work():
        with context():
            a = torch.randn(40, 40, generator=torch.Generator().manual_seed(0))
            got.append([torch.linalg.eigvals(a), torch.linalg.eigvalsh(a, "U"), torch.linalg.svdvals(a)])

    got = []
    work()
    assert "aten._linalg_eigvals.default" in [time.op for time in watched(work).seen.times]
    assert all(map(torch.equal, *got))
    leaf = torch.eye(3, requires_grad=True)
    watched(lambda: torch.linalg.svdvals(leaf).sum().backward())
    assert leaf.grad.equal(torch.eye(3))


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1e-6), (torch.bfloat16, 1e-37)])
def test_underflow_is_minor_and_the_same_fault_above_it_is_not(dtype, size):
    with planted("sin.default", "y.zero_()"):
        small, large = (watched(lambda x=x: torch.full((4,), x, dtype=dtype).sin()) for x in (size, 1e-3))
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


def test_a_call_that_lacks_memory_is_made_again_once_rocmlab_has_let_go():
    with planted("gelu.default", "raise torch.OutOfMemoryError('out of memory')", "calls[0] == 1"):
        seen = watched(lambda: F.gelu(torch.ones(4)))
    assert (seen.outcome, seen.coverage["unjudged"]) == ("healthy", 0)


def test_a_step_that_changes_nothing_is_judged():
    weights, steps = [torch.ones(4)] * 2, [torch.zeros(4)] * 2
    assert watched(lambda: torch._foreach_add_(weights, steps)).coverage["judged"] == 1


def test_what_was_not_judged_is_said():
    seen = watched(lambda: (torch.poisson(torch.ones(4)), torch.eye(4).to_sparse().sum()))
    assert seen.coverage["reasons"]["it draws random numbers"] == {"aten.poisson.default": 1}
    assert "not dense" in repr(seen) and seen.coverage["unjudged"] >= 2


def test_an_extensions_call_is_counted_only_if_it_has_tensors():
    library = torch.library.Library("extension", "DEF")
    for schema, kernel in {"version() -> int": lambda: 7, "noise() -> Tensor": lambda: torch.ones(2)}.items():
        library.impl(library.define(schema), kernel, "CompositeExplicitAutograd")
    try:
        with rocmlab.watch() as seen:
            assert torch.ops.extension.version() == 7  # as torchaudio asks while it is imported
            torch.ops.extension.noise()
    finally:
        library._destroy()
    assert seen.coverage["reasons"] == {"it is not an ATen operator": {"extension.noise.default": 1}}
    assert (seen.coverage["floating"], seen.coverage["unjudged"]) == (1, 1)


def test_an_exception_passes_through_and_the_watching_ends():
    with pytest.raises(RuntimeError, match="cannot be multiplied"), rocmlab.watch() as seen:
        with pytest.raises(rocmlab.LabError, match="has not ended"):
            _ = seen.outcome
        mlp()(torch.ones(2, 5))
    assert (seen.outcome, seen.culprit.site.module) == ("script", "0")
    assert torch._C._len_torch_dispatch_stack() == 0
