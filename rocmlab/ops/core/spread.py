from rocmlab.ops.core.general_judge import judge as judge  # FORWARD
from rocmlab.ops.core.general_judge import reference_inputs

copies = reference_inputs  # FORWARD
