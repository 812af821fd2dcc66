from rocmlab.views.culprit import LATER_WORK_UNCHECKED, call_site, what_happened
from rocmlab.views.phrases import magnitude
from rocmlab.views.phrases import op_name as op_name  # FORWARD

CUT = LATER_WORK_UNCHECKED  # FORWARD
number = magnitude  # FORWARD
place = call_site  # FORWARD
happening = what_happened  # FORWARD
