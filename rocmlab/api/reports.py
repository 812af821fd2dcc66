from rocmlab.api.report import report as report  # FORWARD
