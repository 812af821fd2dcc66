from rocmlab.ops.core.prepared_call import CallFailed as CallFailed  # FORWARD
from rocmlab.ops.core.prepared_call import PreparedCall
from rocmlab.ops.core.prepared_call import Tensors as Tensors  # FORWARD

Trial = PreparedCall  # FORWARD
