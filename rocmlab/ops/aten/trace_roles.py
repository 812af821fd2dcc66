"""What a layer trace needs to know of an ATen operator: a name that devices share, and its role."""

from __future__ import annotations

import re

from rocmlab.model import layer_trace
from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.real_calls import Named

# Each pattern matches whole stems.
_COPIES = r"_to_copy|clone|copy|_pin_memory"
_ADDS = r"add|r?sub"
_STEEP = (
    r"_(safe_|log_|masked_)?softmax\w*|\w*attention\w*|_transformer\w+|sign|sgn|round|floor\w*|ceil|trunc|frac"
    r"|fmod|remainder|(threshold|leaky_relu|hard\w+|softshrink|grid_sampler\w+)_backward"
    # These pick some of their input's numbers, which may be the small ones.
    r"|index(_select)?|gather|take|masked_select|nll_loss\w*|relu"
)
_FREE = r"(nan)?(sum|mean)|v?dot|trace|angle|atan2"
_VENDOR = r"^_?(native|cudnn|miopen|mkldnn)_|_legit\w*|_no_update|_with_update"


def shared_name(traits: Traits) -> str:
    """Return the operator's name without what tells one device's or one library's kernel from another's."""
    if "attention" in traits.stem:
        return "attention_backward" if "backward" in traits.stem else "attention"
    return re.sub(_VENDOR, "", traits.stem).lstrip("_") or traits.label


def role_of(traits: Traits) -> str:
    """Return how a difference in the operator's inputs may show in its output, unless the call is a draw."""
    if traits.solves or re.fullmatch(_FREE, traits.stem):
        return layer_trace.FREE
    if re.fullmatch(_STEEP, traits.stem):
        return layer_trace.STEEP
    return layer_trace.ADDS if re.fullmatch(_ADDS, traits.stem) else layer_trace.PLAIN


def copies(traits: Traits) -> bool:
    """Return whether the operator gives its input again, at most in another dtype, layout or device."""
    return bool(re.fullmatch(_COPIES, traits.stem)) and not traits.lists


def draws(traits: Traits, arguments: Named) -> bool:
    """Return whether a call draws random numbers. Attention and recurrent layers do so only with dropout."""
    if "dropout_p" in traits.names or "dropout" in traits.names:
        return bool(arguments.get("dropout_p") or (arguments.get("dropout") and arguments.get("train", True)))
    return traits.random and arguments.get("train") is not False


def draws_on_any_device(traits: Traits) -> bool:
    """Return whether the CPU can make this operator's draws in a GPU's place."""
    return traits.is_aten and not re.search("attention|rnn|lstm|gru|cudnn|miopen", traits.stem)


def tokens_looked_up(traits: Traits, arguments: Named) -> object:
    """Return the indices of a call that looks tokens up in a table, or None for any other call."""
    return arguments.get("indices") if traits.stem == "embedding" else None
