"""A wrong custom operator is named, laid on its package, and fixed."""

import pytest

pytestmark = pytest.mark.on_device

PACKAGE = """
import torch

@torch.library.custom_op("_C::center", mutates_args=("out",))
def center(out: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    out.copy_((x + 1000) - 1000)
    return out.float().square().mean()
"""
PROGRAM = """
    import torch, kernels
    torch.manual_seed(0)
    x = (torch.randn(16, 64, device=DEVICE) * 0.3).half()
    out = torch.empty_like(x)
    power = torch.ops._C.center(out, x)
    print(power.dtype, f"{((out - x).norm() / x.norm()).item():.2f}")
"""


def test_an_operator_that_is_far_off_in_float16(investigate, python, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text(PACKAGE)
    found = investigate(PROGRAM)
    culprit = found.culprit
    assert (found.outcome, culprit.function, culprit.owner) == ("kernel", "_C.center.default", "kernels"), (
        found
    )
    assert (culprit.site.line, found.workaround.proven) == ("train.py:5", True), found
    assert found.workaround.change == "Run _C::center in float32"
    assert "kernels" in found.to_dict()["answer"][2] and "issue.md" not in found.files, found
    assert float(python("train.py").split()[1]) > 0.4
    assert python("out/fixed.py").split() == ["torch.float32", "0.00"]
