from rocmlab.api.load import RECORDED as RECORDED  # FORWARD
from rocmlab.api.load import load as load  # FORWARD
from rocmlab.api.run import run as run  # FORWARD
from rocmlab.investigation.program.request import PathLike as PathLike  # FORWARD
from rocmlab.investigation.program.request import refuse_options
from rocmlab.investigation.sweeps import is_operator as is_operator  # FORWARD

refuse_others = refuse_options  # FORWARD
