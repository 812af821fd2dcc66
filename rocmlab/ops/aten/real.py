from rocmlab.ops.aten.real_call import (
    blame_exception,
    lowered_precision_reason,
    named_tensors,
    prepare_real_call,
)

blame = blame_exception  # FORWARD
lowered = lowered_precision_reason  # FORWARD
tensors_of = named_tensors  # FORWARD
trial_of = prepare_real_call  # FORWARD
