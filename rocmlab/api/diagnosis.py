from rocmlab.api.diagnose import diagnose as diagnose  # FORWARD
