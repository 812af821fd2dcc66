from rocmlab.api.questions import usual_asker
from rocmlab.api.run import run_program_cases
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.request import Pythons as Pythons  # FORWARD
from rocmlab.investigation.program.request import each_python as each_python  # FORWARD
from rocmlab.investigation.program.session import Session

sweep_program = run_program_cases  # FORWARD


def new_session(
    program: Program, yes: bool
) -> Session:  # TEMPORARY: write Session(program, yes, usual_asker())
    return Session(program, yes, usual_asker())
