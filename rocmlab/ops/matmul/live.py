from rocmlab.ops.matmul.real_calls import READS as READS  # FORWARD
