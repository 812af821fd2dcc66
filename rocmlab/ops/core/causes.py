from rocmlab.ops.core.hardware import CAUSE_NOTES, causes_by_check, explain_failures
from rocmlab.ops.core.hardware import ONE_PASS_VARIANCE as ONE_PASS_VARIANCE  # FORWARD
from rocmlab.ops.core.hardware import SPLIT_SUMS as SPLIT_SUMS  # FORWARD
from rocmlab.ops.core.hardware import cause_of as cause_of  # FORWARD

NOTES = CAUSE_NOTES  # FORWARD
by_check = causes_by_check  # FORWARD
explain = explain_failures  # FORWARD
