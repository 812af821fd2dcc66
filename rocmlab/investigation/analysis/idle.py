from rocmlab.investigation.analysis.ineffective import (
    IneffectiveSetting,
    ineffective_in_program,
    ineffective_in_sweep,
    ineffective_switches,
    native_fallback,
)

Idle = IneffectiveSetting  # FORWARD
idle_in = ineffective_switches  # FORWARD
idle_in_program = ineffective_in_program  # FORWARD
idle_switches = ineffective_in_sweep  # FORWARD
fallback = native_fallback  # FORWARD
