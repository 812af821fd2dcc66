from rocmlab.ops.core.tensor_files import SUFFIX as SUFFIX  # FORWARD
from rocmlab.ops.core.tensor_files import read_safetensors as read_safetensors  # FORWARD
from rocmlab.ops.core.tensor_files import remove_unfinished as remove_unfinished  # FORWARD
from rocmlab.ops.core.tensor_files import write_safetensors

write = write_safetensors  # FORWARD
