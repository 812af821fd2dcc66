from rocmlab.api.why import why as why  # FORWARD
