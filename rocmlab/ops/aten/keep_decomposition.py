from rocmlab.ops.aten.traits import call_decomposed, usual_decomposition

in_parts = call_decomposed  # FORWARD
unbent = usual_decomposition  # FORWARD
