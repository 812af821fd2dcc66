from rocmlab.cli.options import add_operator_commands

add_for_each = add_operator_commands  # FORWARD
