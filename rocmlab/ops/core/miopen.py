from rocmlab.ops.core.logs import (
    MIOPEN_DRIVER,
    MIOPEN_LAYOUTS,
    code_flags,
    miopen_command_start,
    miopen_format,
    read_miopen_dtype,
    read_miopen_layout,
    size_flags,
)

DRIVER = MIOPEN_DRIVER  # FORWARD
LAYOUTS = MIOPEN_LAYOUTS  # FORWARD
codes = code_flags  # FORWARD
command = miopen_command_start  # FORWARD
program = miopen_format  # FORWARD
read_dtype = read_miopen_dtype  # FORWARD
read_layout = read_miopen_layout  # FORWARD
sizes = size_flags  # FORWARD
