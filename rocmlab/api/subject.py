from rocmlab.engine.pool import Pool as Pool  # TEMPORARY: patch rocmlab.investigation.finding.choose.Pool
from rocmlab.investigation.finding.choose import describe_differences

differences = describe_differences  # FORWARD
