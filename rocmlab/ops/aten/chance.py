from rocmlab.ops.aten.judge import judge_random

judge = judge_random  # FORWARD
