from rocmlab.ops.core.tensor_files import reader_for

reader = reader_for  # FORWARD
