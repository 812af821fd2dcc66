"""Custom operators are judged by running them again, which must never harm the program."""

import pytest

from tests import probes
from tests.ops.planting import KEY
from tests.target import ON_GPU, gpu_only

pytestmark = pytest.mark.on_device

DEFINE = """
import random
library, x = torch.library.Library("mine", "DEF"), randn(40, 64).half()
def define(schema, key="CompositeExplicitAutograd"):
    return lambda kernel: library.impl(library.define(schema), kernel, key)
mine = torch.ops.mine
"""


@pytest.fixture
def judged(watched):
    """Returns what the recorder made of `work`, and the verdict or the reason of its custom operator."""

    def run(operator, work="mine.op(x)", after=""):
        seen = watched(work, before=DEFINE + operator, after=f"library._destroy()\n{after}")
        (result,) = (result for result in seen.run.results if result.details.get("work") == "custom")
        return seen, result.message if result.is_unjudged else result.shown

    return run


def operator(*lines, schema="op(Tensor x) -> Tensor", arguments="x", before=""):
    return "\n".join((before, f"@define({schema!r})", f"def op({arguments}):", *(f"    {n}" for n in lines)))


NORM = "x * (x * x).mean(-1, keepdim=True).add(1e-6).rsqrt()"
IN_PLACE = {"schema": "op(Tensor(a!) out, Tensor x) -> ()", "arguments": "out, x"}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "body",
    [
        NORM,
        "F.silu(x[:, :32]) * x[:, 32:]",
        "(x @ x.T / 8).softmax(-1) @ x",
        "x.abs().cumsum(0).sum()",
        "(x / x.abs().amax() * 127).round().to(torch.int8)",
        "x.topk(3).indices",
    ],
)
def test_a_healthy_operator_passes(judged, body, dtype):
    seen, verdict = judged(operator(f"return {body}"), f"mine.op(randn(40, 64, dtype=torch.{dtype}))")
    assert (verdict, seen.outcome, seen.unseen) == ("pass", "healthy", []), seen


@pytest.mark.parametrize(
    ("source", "work"),
    [
        (operator("return (x + 1000) - 1000"), "mine.op(x)"),
        (operator("return x * (1.001 if x.itemsize < 8 else 1)"), "mine.op(x.float())"),
        (operator("return (x * 300).square() / 9e4"), "print(mine.op(x).sum().item())"),
        (operator("return x.argsort() // (1 + (x.itemsize == 2))"), "mine.op(x)"),
        (operator("out.add_((x + 1000) - 1000)", **IN_PLACE), "mine.op(x[:, :32], x[:, 32:])"),
    ],
    ids=["cancels", "float32", "overflows inside", "whole numbers", "writes"],
)
def test_a_wrong_operator_is_named(judged, source, work):
    seen, verdict = judged(source, work)
    assert (verdict, seen.outcome, seen.culprit.function) == ("wrong", "kernel", "mine.op.default"), seen
    assert seen.culprit.facts["right_with"] and seen.culprit.owner == "program"


def test_an_argument_is_written_once(judged):
    source = operator("out.add_(x)", "x.mul_(2)  # which the schema does not say", **IN_PLACE)
    after = "assert out.equal(start + 1) and x.equal(start * 2)"
    _, verdict = judged(source + "\nout, start = torch.ones_like(x), x.clone()", "mine.op(out, x)", after)
    assert verdict == "pass"


def test_memory_that_it_leaves_unwritten_is_not_judged(judged):
    lines = ("y = torch.empty_like(x)", "y[:30] = x[:30].sin()", "return y")
    assert judged(operator(*lines))[1] == "pass"


@pytest.mark.parametrize(
    ("before", "line", "reason", "once"),
    [
        ("calls = 0", "global calls; calls += 1", "state", "calls == 1"),
        ("log = {'sizes': []}", "log['sizes'].append(len(x))", "state", "log == {'sizes': [40]}"),
        ("total = zeros(())", "total.add_(1)", "state", "total == 1"),
        ("steps = iter(range(9))", "next(steps)", "state", "next(steps) == 1"),
        ("import io; log = io.StringIO()", "print(1, file=log)", "side effect", "log.getvalue() == '1\\n'"),
        ("torch.manual_seed(1); true = rand(2), rand(2); torch.manual_seed(1)", "rand(2)", "random",
         "rand(2).equal(true[1])"),
        ("random.seed(1); true = random.random(), random.random(); random.seed(1)", "random.random()",
         "random", "random.random() == true[1]"),
        ("", "x.data_ptr()", "addresses", "True"),
    ],
)  # fmt: skip
def test_an_operator_that_does_more_than_compute_does_it_once(judged, before, line, reason, once):
    seen, verdict = judged(operator(line, "return x + 1", before=before), after=f"assert {once}")
    assert reason in verdict and seen.state == "incomplete" and "mine::op" in seen.unseen[0], seen


def test_a_cache_that_the_first_call_fills_leaves_the_second_to_judge(judged):
    source = operator("return x * cache.setdefault('scale', 2)", before="cache = {}")
    assert judged(source, "mine.op(x), mine.op(x)")[1] == "pass"


@pytest.mark.parametrize(
    ("schema", "arguments", "reason"),
    [
        ("all_reduce(Tensor x) -> Tensor", "x", "communicate"),
        ("attend(Tensor x, str layer_name) -> Tensor", "x, 'layers.0'", "state that its library keeps"),
        ("lookup(Tensor x, int table) -> Tensor", "x, id(x)", "addresses"),
        ("log(Tensor x) -> ()", "x", "side effect"),
        ("op(Tensor x) -> Tensor", "x.long()", "no floating numbers"),
        pytest.param("op(Tensor x) -> Tensor", "x.double()", "same kernel", marks=pytest.mark.cpu_only),
    ],
)
def test_what_cannot_be_repeated_says_why(judged, schema, arguments, reason):
    source = operator(
        "return None" if schema.endswith("()") else "return x + 1", schema=schema, arguments="x, *_"
    )
    assert reason in judged(source, f"mine.{schema.partition('(')[0]}({arguments})")[1]


def test_an_operator_for_one_dtype_says_so(judged):
    source = operator("assert x.dtype == torch.float16", "return x + 1")
    assert "neither a CPU kernel nor" in judged(source)[1]


# A compiled kernel that takes any bytes for float16, stood for by a builtin that has no Python frame.
UNCHECKED = """
import operator
library.impl(library.define("op(Tensor x) -> Tensor"), {}, "CompositeExplicitAutograd")
"""


def test_a_compiled_kernel_is_widened_only_if_it_checks_its_dtype(judged):
    assert "does not check" in judged(UNCHECKED.format("operator.methodcaller('clone')"))[1]
    assert judged(UNCHECKED.format("operator.methodcaller('softmax', 1)"))[1] == "pass"


def test_an_operator_that_is_given_nothing_is_judged(judged):
    source = UNCHECKED.format("operator.methodcaller('new_zeros', 4)")
    assert judged(source, "mine.op(x[:0])")[1] == "pass"


def test_a_kernel_that_misreads_a_wider_input_is_not_blamed(judged):
    source = operator("return x.flatten().view(torch.float16)[: x.numel()].nan_to_num(0).to(x.dtype)")
    assert "changes it as much" in judged(source)[1]


@gpu_only
def test_a_gpu_kernel_that_is_wrong_in_every_dtype_is_judged_by_the_cpus(judged):
    source = "define('op(Tensor x) -> Tensor', 'CPU')(lambda x: x.sin())\n"
    seen, verdict = judged(source + "library.impl('op', lambda x: x.sin() * 1.1, 'CUDA')")
    assert verdict == "wrong" and all(route["on_cpu"] for route in seen.culprit.facts["right_with"]), seen


VISION = """
import torchvision
x, weight = randn(2, 8, 20, 24, requires_grad=True), randn(4, 8, 3, 3, requires_grad=True)
corners, offsets = rand(30, 2) * 40, randn(2, 18, 20, 24, requires_grad=True)
boxes = torch.cat([corners, corners + 8 + rand(30, 2) * 30], 1)
"""
VISION_CALLS = {
    "roi_align": "torchvision.ops.roi_align(x, [boxes[:9], boxes[9:]], 5, 0.25, 2).sin().sum().backward()",
    "deform_conv2d": "torchvision.ops.deform_conv2d(x, offsets, weight, padding=1).sin().sum().backward()",
}
PLANT = """
op, library = torch.ops.torchvision.{name}.default, torch.library.Library("torchvision", "IMPL")
real = torch.library.get_kernel(op, "{key}")
def planted(keys, x, *args):
    return real.call_boxed(keys, x, *args) * (1 if x.dtype == torch.float64 else 1.01)
library.impl(op, planted, "{key}", with_keyset=True)
"""


@pytest.fixture
def with_torchvision(watched):
    watched("ones(1); import importlib.util; print(importlib.util.find_spec('torchvision'))")
    if "None" in watched.printed.split():
        pytest.skip("it needs torchvision")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", [*VISION_CALLS, "nms"])
def test_torchvisions_operators_raise_no_alarm(watched, with_torchvision, name, dtype):
    if (name, dtype) == ("deform_conv2d", "float16") and not ON_GPU:
        pytest.skip("it adds its offsets to pixel numbers in float16, and only a second kernel excuses that")
    given = f"x, weight, offsets, boxes = (t.to(torch.{dtype}) for t in (x, weight, offsets, boxes))"
    call = VISION_CALLS.get(name, "torchvision.ops.nms(boxes, rand(30).to(boxes), 0.4)")
    seen = watched(f"try: {call}\nexcept RuntimeError as error: print(error)", before=VISION + given)
    if "not implemented for" in watched.printed:
        pytest.skip(f"it has no kernel for {dtype}")
    assert (seen.outcome, seen.unseen) == ("healthy", []), seen


@pytest.mark.parametrize("name", VISION_CALLS)
def test_a_fault_in_torchvision_is_laid_on_it(watched, with_torchvision, pool, name):
    probes.require(pool, "get_kernel")
    before = VISION + PLANT.format(name=name, key=KEY)
    seen = watched(VISION_CALLS[name], before=before, after="library._destroy()")
    assert (seen.culprit.function, seen.culprit.owner) == (f"torchvision.{name}.default", "torchvision"), seen
