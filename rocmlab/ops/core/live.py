from rocmlab.ops.core.real_calls import MOST_UNCUT, SliceChoice, fits_within, spaced_slices, wanted_outputs
from rocmlab.ops.core.real_calls import TOO_LARGE as TOO_LARGE  # FORWARD
from rocmlab.ops.core.real_calls import Named as Named  # FORWARD
from rocmlab.ops.core.real_calls import Piece as Piece  # FORWARD
from rocmlab.ops.core.real_calls import Reader as Reader  # FORWARD
from rocmlab.ops.core.real_calls import Reading as Reading  # FORWARD
from rocmlab.ops.core.real_calls import allows_tf32 as allows_tf32  # FORWARD
from rocmlab.ops.core.real_calls import peak as peak  # FORWARD
from rocmlab.ops.core.real_calls import present as present  # FORWARD

WHOLE = MOST_UNCUT  # FORWARD
Aim = SliceChoice  # FORWARD
spaced = spaced_slices  # FORWARD
shrunk = fits_within  # FORWARD
wanted = wanted_outputs  # FORWARD
