"""What must be known of an operator to make a real call of it again, on other and wider numbers."""

from __future__ import annotations

import re
from typing import Any

from rocmlab.ops.aten.traits import Traits, tensors_in

# Each pattern matches whole stems.
# These vendors' and fused kernels may take wider numbers for their own kind, without an error.
NEVER_WIDENED = re.compile(
    r"\w*attention(_forward|_backward)?|\w*rnn\w*|_cudnn_\w+|_fused_(adamw?|sgd|adagrad)|_amp_\w+"
    r"|_(scaled|grouped|weight|cslt|sparse_semi)\w*_mm\w*"
)
ASSERT_A_RANGE = re.compile(r"binary_cross_entropy(_backward)?|bernoulli|multinomial")  # of floating inputs
# Operators that take functions, and that can be called again as they are with wider tensors.
WIDENED_WITH_FUNCTIONS = ("flex_attention", "flex_attention_backward")


def written_by(traits: Traits, arguments: dict[str, Any]) -> list[Any]:
    """Return the tensors that a call overwrites. A batch norm that does not train leaves its statistics."""
    if arguments.get("training") is False and traits.stem.endswith("batch_norm"):
        return tensors_in([arguments.get(name) for name in traits.outs])
    return tensors_in([arguments.get(name) for name in traits.writes])


def with_ties_reversed(traits: Traits, arguments: dict[str, Any]) -> Any:
    """Sort the other way round among equal numbers, as a sort that is not stable may."""
    tensor, dim = arguments["self"], arguments.get("dim", -1)
    positional, keywords = traits.as_arguments({**arguments, "self": tensor.flip(dim)})
    values, indices = traits.function(*positional, **keywords)
    return values, (tensor.shape[dim] - 1 if tensor.dim() else 0) - indices
