from rocmlab.ops.aten.to_case import NoCase as NoCase  # FORWARD
from rocmlab.ops.aten.to_case import exact_case, similar_case

case_like = similar_case  # FORWARD
case_of = exact_case  # FORWARD
