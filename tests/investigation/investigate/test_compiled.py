"""From a program that torch.compile gets wrong to its answer and its files."""

import subprocess
import textwrap

import pytest

from tests import target

pytestmark = pytest.mark.on_device

# The faults are planted as the compiler is imported. The tag keeps their code apart in its cache.
PLANTING = """
    import importlib.util, sys, torch
    torch.compiler.config.cache_key_tag = {tag!r}

    class Planter:
        def find_spec(self, name, path=None, target=None):
            if name == {module!r}:
                sys.meta_path.remove(self)
                spec = importlib.util.find_spec(name)
                load = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (load(module), plant(module))
                return spec

    sys.meta_path.insert(0, Planter())
    aten = torch.ops.aten
"""
WRONG_PASS = """
    def plant(post_grad):
        def swap(graph):
            for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
                node.args = node.args[::-1]
        post_grad.remove_assert_ops = swap
"""
WRONG_TRACE = """
    def plant(graphs):
        usual = graphs.SubgraphTracer.create_node
        def create_node(self, op, target, *args, **kwargs):
            return usual(self, op, torch.sigmoid if target is torch.tanh else target, *args, **kwargs)
        graphs.SubgraphTracer.create_node = create_node
"""
WRONG_RSQRT = """
    def plant(lowering):
        usual, table = lowering.lowerings[aten.rsqrt.default], lowering.lowerings
        table[aten.rsqrt.default] = lambda x: table[aten.mul.Tensor](usual(x), 1.05)
"""
WRONG_SILU_GRADIENT = """
    def plant(decomposition):
        decomposition.decompositions[aten.silu_backward.default] = lambda grad, x: grad * x.sigmoid()
"""
PRODUCTS = """
    import torch
    torch.manual_seed(0)
    def products(secret, other):
        mixed = torch.bmm(secret, other)
        return mixed[0] @ other[1]
    print(f"{torch.compile(products)(*torch.randn(2, 2, 6, 6).to(DEVICE).unbind()).sum():.3f}")
"""
GATED = """
    import torch
    torch.manual_seed(0)
    class Gate(torch.nn.Module):
        def forward(self, secret):
            return torch.tanh(secret) * secret
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Gate()).to(DEVICE)
    model = torch.compile(model, backend="eager", fullgraph=FULLGRAPH)
    other = torch.compile(lambda x: x.cos() + torch.compiler.is_compiling(), backend="eager")
    for step in range(3):
        loss = model(torch.randn(2, 4).to(DEVICE)).sum()
    print(f"{loss.item():.3f}", int(other(torch.zeros(()))), *model.state_dict())
"""
LLAMA = """
    import torch, transformers
    torch.manual_seed(0)
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_attention_heads=2)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False)
    model = torch.compile(transformers.LlamaForCausalLM(config).to(DEVICE))
    tokens = torch.randint(64, (2, 16), device=DEVICE)
    model(tokens, labels=tokens).loss.backward()
"""


@pytest.fixture
def plant_in(plant, request):
    def install(module, fault):
        plant(textwrap.dedent(fault) + textwrap.dedent(PLANTING.format(module=module, tag=request.node.name)))

    return install


def test_a_wrong_pass_is_turned_off(investigate, plant_in, python, tmp_path):
    plant_in("torch._inductor.fx_passes.post_grad", WRONG_PASS)
    found = investigate(PRODUCTS)
    narrowed, (_, where, whose, advice, _) = found.to_dict()["narrowed"], found.to_dict()["answer"]
    assert (found.outcome, found.workaround.proven) == ("kernel", True), found
    assert (narrowed["stage"], narrowed["step"]) == (
        "inductor",
        {"kind": "pass", "name": "remove_assert_ops"},
    )
    assert (narrowed["lines"], where) == (["train.py:4"], "train.py:4, in products.")
    assert "fails with torch alone" in whose
    assert advice.startswith("Turn off inductor's pass remove_assert_ops.")
    assert "torch.bmm(secret, other)" in str(found)

    texts = {name: found.files[name].read_text("utf-8") for name in ("repro.py", "issue.md", "report.html")}
    assert texts["repro.py"].strip() in texts["issue.md"]
    assert [name for name, text in texts.items() if "(secret" in text] == []
    python("out/repro.py", planted=False)  # it passes with a compiler that is right

    # The lines mend the script too, when they are pasted.
    pasted = texts["repro.py"].replace("import torch\n", f"import torch\n{found.workaround.snippet}", 1)
    python("-c", pasted)


@pytest.mark.parametrize(
    ("fullgraph", "change"),
    [
        pytest.param(False, "Run Gate.forward eagerly, and compile the rest", marks=target.gpu_only),
        (True, "Run Sequential without torch.compile"),
    ],
)
def test_a_function_that_is_traced_wrongly_runs_eagerly(investigate, plant_in, python, fullgraph, change):
    plant_in("torch._dynamo.output_graph", WRONG_TRACE)
    found = investigate(GATED.replace("FULLGRAPH", str(fullgraph)))
    assert (found.narrowed.narrowing.stage, found.narrowed.lines) == ("dynamo", ("train.py:5",)), found
    assert (found.workaround.change, found.workaround.proven) == (change, True), found
    # The other function is still compiled, and the model's weights keep their names.
    assert python("out/fixed.py") == python("train.py", planted=False)

    texts = {name: found.files[name].read_text("utf-8") for name in ("repro.py", "issue.md", "report.html")}
    assert [name for name, text in texts.items() if "tanh(secret)" in text] == ["repro.py"]


@target.gpu_only
def test_a_function_with_gpu_graphs_is_narrowed_down_too(investigate, plant_in):
    plant_in("torch._inductor.lowering", WRONG_RSQRT)
    found = investigate("""
        import torch
        scale = torch.compile(lambda x: x.exp().rsqrt() + 1, mode="reduce-overhead")
        for step in range(4):
            print(scale(torch.randn(64, device=DEVICE)).sum())
    """)
    assert (found.narrowed.narrowing.needed, found.workaround.proven) == (("rsqrt",), True), found
    assert "repro.py" in found.files, found


@target.gpu_only
@pytest.mark.parametrize(
    ("module", "fault", "step", "backward"),
    [
        ("torch._inductor.lowering", WRONG_RSQRT, "aten.rsqrt.default", False),
        ("torch._inductor.decomposition", WRONG_SILU_GRADIENT, "aten.silu_backward.default", True),
    ],
    ids=["forward", "backward"],
)
def test_one_operator_is_found_in_a_language_model(investigate, plant_in, module, fault, step, backward):
    if subprocess.run([target.PYTHON, "-c", "import transformers"], capture_output=True).returncode:
        pytest.skip("it needs transformers")
    plant_in(module, fault)
    found = investigate(LLAMA)
    known = found.narrowed.narrowing
    assert (found.culprit.backward, known.step, len(known.needed)) == (backward, step, 1), found
    assert (found.workaround.change, found.workaround.proven) == (known.fix.words, True), found
    assert "repro.py" in found.files, found
