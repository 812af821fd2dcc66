from rocmlab.model.call import Site as Site  # FORWARD
