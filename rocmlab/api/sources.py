from rocmlab.diagnosis.sources import as_log_source

readable = as_log_source  # FORWARD
