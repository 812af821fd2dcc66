"""What an answer says of the kernel that AMD's debug agent has named."""

from __future__ import annotations

import re

from rocmlab.investigation.recording.faulted_kernel import FaultedKernel
from rocmlab.views.phrases import as_sentence

UNTRIED = "How rocmlab uses that agent rests on the agent's source, and has never been tried on an AMD GPU."
LONGEST_NAME = 400  # a template's can run to thousands of characters


def short_kernel_name(name: str) -> str:
    """Return a C++ kernel's name without its return type, its template's arguments and its parameters."""
    plain = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.split(r"[<(]", plain)[0].strip() or name


def kernel_remark(kernel: FaultedKernel) -> str:
    """Return what the run under the agent has shown."""
    if kernel.name:
        name = kernel.name if len(kernel.name) <= LONGEST_NAME else f"{kernel.name[:LONGEST_NAME]}..."
        inside = f", inside {short_kernel_name(kernel.function)}" if kernel.function else ""
        library = f" Its code is in {kernel.library}." if kernel.library else ""
        found = f"AMD's debug agent saw the fault in the kernel {name}{inside}.{library}"
    elif kernel.agent_error:
        found = as_sentence(f"AMD's debug agent could not be used to name the kernel: {kernel.agent_error}")
    else:
        found = "The program was also run under AMD's debug agent, which named no kernel."
    return f"{found} {UNTRIED}"
