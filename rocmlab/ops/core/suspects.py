from rocmlab.ops.core.simplify import CHANNELS_LAST as CHANNELS_LAST  # FORWARD
from rocmlab.ops.core.simplify import CHANNELS_LAST_OR_FLAT as CHANNELS_LAST_OR_FLAT  # FORWARD
from rocmlab.ops.core.simplify import UnusualFeature, axis_feature
from rocmlab.ops.core.simplify import mixed_layouts as mixed_layouts  # FORWARD

Suspect = UnusualFeature  # FORWARD
on_axis = axis_feature  # FORWARD
