from rocmlab.ops.core.real_calls import dtype_of as dtype_of  # FORWARD
from rocmlab.ops.core.real_calls import input_axes as input_axes  # FORWARD
from rocmlab.ops.core.real_calls import layout_name

layout = layout_name  # FORWARD
