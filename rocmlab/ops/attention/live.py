from rocmlab.ops.attention.real_calls import READS as READS  # FORWARD
