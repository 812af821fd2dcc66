"""Which of torch's attention kernels takes a call, and why the others decline it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from importlib import import_module
from typing import Any

from rocmlab.model.call import Setting
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.trial import Trial

SWITCHES = {"flash": "flash", "efficient": "mem_efficient", "math": "math", "cudnn": "cudnn"}
_NUMBERS = {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}  # of torch.nn.attention.SDPBackend
_NO_REASON = re.compile(r"not used because|runtime disabled|TORCH_CUDNN_SDPA_ENABLED")
NONE_LEFT = re.compile(r"No available kernel|No viable backend|Invalid backend")


def only(backends: Collection[str]) -> tuple[Setting, ...]:
    module = "torch.backends.cuda"  # they hold on the CPU too
    return tuple(
        Setting(f"{module}.{word}_sdp_enabled()", name in backends, f"{module}.enable_{word}_sdp({{}})")
        for name, word in SWITCHES.items()
    )


def _choice(*args: Any, **kwargs: Any) -> str:
    try:
        return _NUMBERS.get(torch._fused_sdp_choice(*args, **kwargs), "another")
    except RuntimeError:
        return ""


def _reason(name: str, query: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    """Torch says why a backend declines only when no other is allowed."""
    if name != "flash" and not query.is_cuda:
        return "it needs a GPU"
    module, always = import_module("torch.nn.attention"), torch.is_warn_always_enabled()
    alone = module.sdpa_kernel(getattr(module.SDPBackend, f"{name.upper()}_ATTENTION"))
    with warnings.catch_warnings(record=True) as said, alone:
        warnings.simplefilter("always")
        torch.set_warn_always(True)
        taken = _choice(query, *args, **kwargs)
        torch.set_warn_always(always)
    texts = (" ".join(str(one.message).partition("(Triggered")[0].split()) for one in said)
    reasons = dict.fromkeys(text.rstrip(".") for text in texts if not _NO_REASON.search(text))
    return "it is switched off" if taken else ". ".join(reasons) or "torch gives no reason"


def backend(trial: Trial, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    asked = trial.case["backend"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the call itself will warn
        trial.backend = _choice(query, key, *args, **kwargs)
    if not trial.backend and asked not in ("default", "math"):
        trial.details["declined"] = {asked: _reason(asked, query, key, *args, **kwargs)}
    if trial.backend != "math":
        return
    # Math widens 16-bit input, and holds the scores and their softmax at once.
    held = 2 * query.shape[:-1].numel() * key.shape[-2] * max(4, query.element_size())
    trial.details["scores_bytes"] = held
    if asked == "math":
        return
    fast = ("flash", "efficient") if query.is_cuda else ("flash",)
    trial.details["declined"] = declined = {name: _reason(name, query, key, *args, **kwargs) for name in fast}
    trial.notes.append(f"It fell to the math backend, which needs {_size(held)} more for the scores.")
    trial.notes += [f"{name.capitalize()} declined it: {reason}." for name, reason in declined.items()]


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 999e6 else f"{count / 1e6:.3g} MB"


def excuse(trial: Trial, error: Exception) -> str:
    if isinstance(error, TypeError) and "enable_gqa" in str(error):
        return f"torch {torch.__version__} has no grouped queries; they came with 2.5"
    asked = trial.case["backend"]
    if asked != "default" and NONE_LEFT.search(str(error)):
        return f"{asked} declines it: {trial.details.get('declined', {}).get(asked, 'torch gives no reason')}"
    return ""
