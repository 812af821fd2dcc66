from rocmlab.engine.outputs import free_name as free_name  # FORWARD
from rocmlab.engine.outputs import write_under_free_name
from rocmlab.engine.saving import save_under_free_name

file = write_under_free_name  # FORWARD
file_run = save_under_free_name  # FORWARD
