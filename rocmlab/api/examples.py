from rocmlab.api.example import example as example  # FORWARD
