"""Reading the name of the GPU kernel that faulted from what AMD's debug agent has printed.

The format is that of `print_wavefronts` in github.com/ROCm/rocr_debug_agent. For each wave it prints a
heading, then the registers and the local memory, which hold the user's data, and then a disassembly. Only
names are taken from it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from urllib.parse import unquote

# Older agents do not name the kernel here.
_WAVE = re.compile(
    r"wave_\d+: pc=0x[0-9a-f]+ (?:\(kernel_code_entry=(?:0x[0-9a-f]+ <(?P<kernel>.*)>)?.*\) )?"
    r"\((?:stopped, reason: (?P<reason>[A-Z0-9_|]+)|running)\)"
)
_FUNCTION = re.compile(r"Disassembly(?: for function (?P<function>.*))?:")
_CODE_FILE = re.compile(r"code object: file://(?:[^#?]*/)?(?P<file>[^/#?]+)(?:[#?].*)?")
_MEMORY_REASONS = {"MEMORY_VIOLATION", "ADDRESS_ERROR", "APERTURE_VIOLATION"}
_ERROR = "rocm-debug-agent: error: "


@dataclass(frozen=True)
class FaultedKernel:
    """What the debug agent said of a GPU's memory fault. Without a `name`, it named no kernel."""

    name: str = ""
    function: str = ""  # that the kernel was in, if that is another
    library: str = ""  # the file of its code, without the folder; empty for code that was loaded from memory
    agent_error: str = ""  # why the agent itself gave up, if it did


def read_agent_output(lines: Iterable[str]) -> FaultedKernel:
    """Return the kernel in which most of the waves stopped that made a bad access to memory."""
    waves: list[FaultedKernel] = []
    is_faulty, has_disassembly, error = True, True, ""  # a log that was cut may begin with a disassembly
    for line in map(str.strip, lines):
        if wave := _WAVE.fullmatch(line):
            is_faulty, has_disassembly = bool(_MEMORY_REASONS & set((wave["reason"] or "").split("|"))), False
            if is_faulty:
                waves.append(FaultedKernel(wave["kernel"] or ""))
        elif is_faulty and (found := _FUNCTION.fullmatch(line)):
            kernel = "" if has_disassembly else waves.pop().name
            function, has_disassembly = found["function"] or "", True
            waves.append(FaultedKernel(kernel or function, function if kernel not in ("", function) else ""))
        elif is_faulty and waves and (found := _CODE_FILE.fullmatch(line)):
            waves[-1] = replace(waves[-1], library=unquote(found["file"]))
        elif line.startswith(_ERROR):
            error = error or line.removeprefix(_ERROR)
    named = Counter(wave for wave in waves if wave.name)
    return named.most_common(1)[0][0] if named else FaultedKernel(agent_error=error)
