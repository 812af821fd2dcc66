"""Compiled regions on a GPU: a Llama with faults planted in inductor, GPU graphs, and a full card."""

import pytest

from tests.target import gpu_only

pytestmark = [pytest.mark.on_device, gpu_only, pytest.mark.needs("triton")]

LLAMA = """
    import importlib.util, torch._inductor.config
    if not importlib.util.find_spec("transformers"):
        print("NO TRANSFORMERS")
        model = lambda **batch: ones(1, requires_grad=True)
    else:
        import transformers
        sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=4, vocab_size=512)
        config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
        model = torch.compile(transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16))
    tokens = randint(512, (2, 32))

    def plant(graph):
        is_backward = any("tangents" in node.name for node in graph.nodes)
        for node in list(graph.nodes):
            if is_backward == {backward} and node.target is torch.ops.aten.{operator}:
                with graph.inserting_after(node):
                    larger = graph.call_function(torch.ops.aten.mul.Tensor, (node, {factor}))
                larger.meta.update(node.meta)
                node.replace_all_uses_with(larger, lambda user: user is not larger)

    torch._dynamo.reset()
    torch._inductor.config.post_grad_custom_post_pass = plant
"""
UNPLANT = "torch._inductor.config.post_grad_custom_post_pass = None"


def verdicts(seen):
    compiled = [result for result in seen.run.results if result.details.get("work") == "compiled"]
    print(*(f"{result.details['op']}: {result.shown} {result.message}" for result in compiled), sep="\n")
    return {(result.details["backward"], result.verdict) for result in compiled}


@pytest.mark.parametrize(
    ("backward", "operator", "factor"), [(False, "rsqrt.default", 1.05), (True, "sum.dim_IntList", 1.1)]
)
def test_a_fault_in_a_compiled_llama_is_laid_on_its_pass(watched, backward, operator, factor):
    before = LLAMA.format(backward=backward, operator=operator, factor=factor)
    seen = watched("model(input_ids=tokens, labels=tokens)[0].backward()", before=before, after=UNPLANT)
    if "NO TRANSFORMERS" in watched.printed:
        pytest.skip("the Python under test has no transformers")
    found = verdicts(seen)
    assert (backward, "wrong") in found and ((False, "pass") in found) == backward
    culprit = seen.culprit
    assert (seen.outcome, culprit.op, culprit.facts["backward"]) == ("kernel", "LlamaForCausalLM", backward)
    assert "modeling_llama.py" in culprit.site.line


def test_gpu_graphs_and_dropout_pass_and_give_what_they_give_unwatched(watched):
    before = """
        def train():
            torch._dynamo.reset(), torch.manual_seed(0)
            model = nn.Sequential(mlp(), nn.Dropout(0.2), nn.Linear(2, 4).to(DEVICE))
            compiled, losses = torch.compile(model, mode="reduce-overhead"), []
            for _ in range(5):
                model.zero_grad()
                (loss := compiled(randn(64, 8)).square().mean()).backward()
                losses.append((loss.item(), model[2].weight.grad.sum().item()))
            return losses
    """
    seen = watched("losses = train()", before=before, after="print('same', losses == train())")
    assert verdicts(seen) == {(False, "pass"), (True, "pass")} and not seen.culprit
    assert "same True" in watched.printed


@pytest.mark.needs("own memory")
@pytest.mark.alone
def test_a_region_that_leaves_no_room_for_its_judge_still_runs(watched):
    before = """
        x, function = randn(1 << 26), torch.compile(lambda x: x.sin().cos().sum())
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.7 * 2**30 / torch.cuda.mem_get_info()[1])
    """
    after = "torch.cuda.set_per_process_memory_fraction(1.0)"
    seen = watched("print('finite', function(x).isfinite().item())", before=before, after=after)
    assert verdicts(seen) == {(False, "unsupported")} and "finite True" in watched.printed
    assert any("no memory" in result.message for result in seen.run.results)
    assert seen.state == "incomplete" and not seen.culprit
