from rocmlab.api.shrink import script as script  # FORWARD
from rocmlab.api.shrink import shrink as shrink  # FORWARD
