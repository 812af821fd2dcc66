from rocmlab.views.redaction import command_lines as command_lines  # FORWARD
from rocmlab.views.redaction import command_lines_of as command_lines_of  # FORWARD
from rocmlab.views.redaction import redactor_for as redactor_for  # FORWARD
from rocmlab.views.redaction import without_control_codes
from rocmlab.views.remarks import EXAMPLE_LOG as EXAMPLE_LOG  # FORWARD

plain = without_control_codes  # FORWARD
