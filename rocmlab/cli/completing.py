from rocmlab.cli.options import (
    complete_device,
    complete_example_log,
    complete_from,
    complete_list_from,
    complete_notebook,
    complete_switch,
    complete_variable,
)

among = complete_from  # FORWARD
in_list = complete_list_from  # FORWARD
devices = complete_device  # FORWARD
notebooks = complete_notebook  # FORWARD
logs = complete_example_log  # FORWARD
variables = complete_variable  # FORWARD
switches = complete_switch  # FORWARD
