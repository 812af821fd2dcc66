from rocmlab.api.investigate import Investigation as Investigation  # FORWARD
