from rocmlab.investigation.finding.choose import describe_differences

differences = describe_differences  # FORWARD
