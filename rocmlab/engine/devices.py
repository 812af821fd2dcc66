from rocmlab.engine.runners import notes_on_devices
from rocmlab.engine.runners import of_one_model as of_one_model  # FORWARD
from rocmlab.engine.runners import why_no_gpu as why_no_gpu  # FORWARD

notes_on = notes_on_devices  # FORWARD
