from rocmlab.api.run import run_program_cases
from rocmlab.investigation.program.request import Pythons as Pythons  # FORWARD
from rocmlab.investigation.program.request import each_python as each_python  # FORWARD

sweep_program = run_program_cases  # FORWARD
