from rocmlab.checkup.examine import search_failed_checks as search_failed_checks  # FORWARD
