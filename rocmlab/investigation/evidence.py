from rocmlab.investigation.finding.evidence import _COLLECT_ENV as _COLLECT_ENV  # FORWARD
from rocmlab.investigation.finding.evidence import Evidence as Evidence  # FORWARD
