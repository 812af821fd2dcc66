from rocmlab.investigation.program.request import SEVERAL_TIMES as SEVERAL_TIMES  # FORWARD
from rocmlab.views.phrases import byte_size
from rocmlab.views.program_figures import failure_rate, program_facts, wall_seconds, wall_time

size = byte_size  # FORWARD
rate = failure_rate  # FORWARD
seconds = wall_seconds  # FORWARD
wall = wall_time  # FORWARD
facts = program_facts  # FORWARD
