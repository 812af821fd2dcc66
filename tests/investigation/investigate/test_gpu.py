"""What only a GPU has: it runs ahead of the program, and its memory is small."""

import pytest

from tests.ops.planting import around_kernel
from tests.target import gpu_only

pytestmark = [pytest.mark.on_device, gpu_only]
NO_WAITING = {"watcher.WAITED": 0}

# The 4,000th call of gelu comes long after the recorder has stopped waiting for each kernel.
LOOP = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.Tanh()).to(DEVICE)
    total = 0
    with torch.no_grad():
        for step in range(4100):
            total = total + model(torch.randn(8, 64, device=DEVICE)).mean()
    print(f"{total.item():.2f}")
"""
WILD_WRITE = """\
nowhere = torch._C._construct_storage_from_data_pointer(1 << 12, y.device, 1024)
y.new_empty(0).set_(nowhere).fill_(1)"""


@pytest.mark.parametrize(
    ("fault", "how"),
    [
        pytest.param("y[0, 0] = float('nan')", "wrong", id="nan"),
        pytest.param(WILD_WRITE, "error", id="memory", marks=pytest.mark.alone),
    ],
)
def test_a_late_fault_is_laid_on_its_own_call(investigate, plant, python, fault, how):
    plant(around_kernel("gelu.default", fault, "calls[0] == 4000"))
    found = investigate(LOOP, yes=True)
    assert (culprit := found.culprit), found
    assert (found.outcome, culprit.op) == ("kernel", "aten.gelu.default"), found
    # ROCm's runtime may end the process, where CUDA's raises.
    assert culprit.how == how or (found.machine.kind, how, culprit.how) == ("rocm", "error", "crash"), found
    assert (culprit.repeat, culprit.site.module, found.workaround.proven) == (4000, "1", True), found
    assert python("out/fixed.py") == python("train.py", planted=False)


def test_outputs_are_measured_before_they_are_overwritten_freed_or_in_the_way(watched):
    work = """
        torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
        for step in range(7):  # the last is no power of two, and so is not judged
            x = full((1 << 25,), 5.0 - step)
            x.sin().untyped_storage().resize_(0)
            for _ in range(5):
                x.cos()
            (x + 0.5).sqrt().zero_()
    """
    seen = watched(work, after="torch.cuda.set_per_process_memory_fraction(1.0)", constants=NO_WAITING)
    assert (seen.culprit.op, seen.culprit.how) == ("aten.sqrt.default", "unseen"), seen


def test_a_late_infinity_in_one_of_several_gradients_is_noticed(watched):
    before = """
        weight = zeros(1, 1, 1, 1, requires_grad=True)
        given = [full((1, 1, 2, 2), value) for value in [1.0] * 6 + [3e38]]
    """
    work = "for x in given: torch.autograd.grad(torch.conv2d(x, weight), weight, x)"
    seen = watched(work, before=before, constants=NO_WAITING)
    assert (seen.culprit.function, seen.culprit.how) == ("aten.convolution_backward.default", "unseen"), seen


@pytest.mark.alone
def test_a_late_index_out_of_range_is_the_programs(investigate):
    source = """
        import torch
        table, total = torch.nn.Embedding(4000, 4).to(DEVICE), 0
        for step in range(4010):
            total = total + table(torch.full((2,), step, device=DEVICE)).detach().sum()
        print(total.item())
    """
    found = investigate(source, yes=True)
    assert (found.outcome, found.culprit.site.line, found.culprit.repeat) == ("script", "train.py:4", 4001), (
        found
    )


@pytest.mark.torch_fault("cuda-interpolate-16-bit-backward")
def test_the_real_bilinear_fault(investigate, python):
    source = """
        import torch
        torch.manual_seed(0)
        from torch import nn
        model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Upsample(scale_factor=32, mode="bilinear"))
        x = torch.randn(1, 3, 4, 4).to(DEVICE, torch.bfloat16)
        (model.to(x)(x) + 8).abs().sum().backward()
        print(model[0].bias.grad[0].item())
    """
    found = investigate(source)
    assert (found.outcome, found.culprit.op) == ("kernel", "aten.upsample_bilinear2d_backward.default"), found
    assert (found.culprit.site.module, found.workaround.proven) == ("1", True), found
    assert float(python("out/fixed.py")) == 128 * 128 > 2 * float(python("train.py"))


def test_a_loss_scaler_that_skips_steps_early_and_late_is_healthy(investigate):
    source = """
        import torch
        from torch import nn
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 4)).to(DEVICE)
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(growth_interval=5)
        skipped = []
        for step in range(400):
            with torch.autocast("cuda"):
                loss = model(torch.randn(8, 64, device=DEVICE)).square().sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            before = scaler.get_scale()
            scaler.update()
            optimizer.zero_grad()
            skipped += [step] if scaler.get_scale() < before else []
        assert skipped[0] == 0 and skipped[-1] > 350
    """
    found = investigate(source)
    assert found.outcome == "healthy", found


@pytest.mark.needs("triton")
def test_compiled_code_and_a_graph_run_as_they_do_unwatched(investigate):
    source = """
        import torch
        torch.cuda.set_device(DEVICE)
        x = torch.randn(64, 64, device=DEVICE)
        compiled = torch.compile(lambda x: (x @ x).sin() * 2 + torch.compiler.is_compiling())
        compiled(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x.cos()
        graph.replay()
        assert y.equal(x.cos())
    """
    found = investigate(source)
    assert (found.outcome, found.call_summary.work_kinds) == ("healthy", {"compiled", "graph"}), found


@pytest.mark.alone
def test_slow_shows_the_search_for_each_new_shape(investigate):
    source = """
        import torch
        torch.backends.cudnn.benchmark = True
        conv = torch.nn.Conv2d(64, 64, 3).to(DEVICE)
        for size in 2 * [*range(64, 96)]:
            conv(torch.ones(8, 64, size, size, device=DEVICE))
    """
    found = investigate(source, slow=True, search_seconds=1)
    assert (found.outcome, found.culprit.op, found.call_summary.times[0].shapes) == ("slow", "conv", 32), (
        found
    )


@pytest.mark.needs("own memory")
@pytest.mark.alone
def test_a_model_that_fills_the_card_still_runs(investigate):
    source = """
        import torch
        from torch import nn
        model = nn.Sequential(nn.Linear(4096, 4096), nn.LayerNorm(4096), nn.ReLU(True), nn.Linear(4096, 4096))
        model.to(DEVICE, torch.bfloat16)
        x = torch.randn(32768, 4096, device=DEVICE, dtype=torch.bfloat16)
        def step():
            model.zero_grad()
            model(x).add_(1).mean().backward()
        with torch.utils._python_dispatch._disable_current_modes():
            step(), step()
        rest = torch.empty(torch.cuda.mem_get_info(DEVICE)[0] - (64 << 20), dtype=torch.uint8, device=DEVICE)
        step(), step(), step()
    """
    found = investigate(source, search_seconds=1)
    assert (
        found.outcome == "healthy" and found.coverage["floating_judged"] >= 0.9 * found.coverage["floating"]
    ), found


TRITON = """
    import torch, triton, triton.language as tl
    @triton.jit
    def gather(source, target, stride, N: tl.constexpr):
        at = tl.arange(0, N)
        tl.store(target + at, tl.load(source + at.to(tl.int64) * stride))
    torch.cuda.set_device(DEVICE)
    layer, x = torch.nn.Linear(64, 64).to(DEVICE), torch.randn(64, device=DEVICE)
    for _ in range(EARLIER_CALLS):
        x.neg()
    y = torch.empty_like(x)
    gather[(1,)](x, y, STRIDE, 64)
    print(layer(y[None]).sum().item())
"""


@pytest.mark.needs("triton")
@pytest.mark.alone
@pytest.mark.parametrize("earlier_calls", [0, 11_000], ids=["waited for", "running ahead"])
def test_a_triton_kernel_that_reads_out_of_bounds_is_not_laid_on_the_next_call(investigate, earlier_calls):
    found = investigate(
        TRITON.replace("STRIDE", "1 << 30").replace("EARLIER_CALLS", str(earlier_calls)), yes=True
    )
    assert (found.culprit.op, found.culprit.owner, found.culprit.site.line) == (
        "gather",
        "program",
        "train.py:11",
    ), found
    assert not found.blames_pytorch and "issue.md" not in found.files
