from rocmlab.api.gate import FindingError as FindingError  # FORWARD
from rocmlab.api.gate import gate as gate  # FORWARD
from rocmlab.api.gate import parameters as parameters  # FORWARD
from rocmlab.model.notebook_parameters import assigned_names as assigned_names  # FORWARD
from rocmlab.model.notebook_parameters import parse_like

like = parse_like  # FORWARD
