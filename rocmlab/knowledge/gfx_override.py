from rocmlab.knowledge.gpus import GFX_OVERRIDE
from rocmlab.knowledge.gpus import dangerous_overrides as dangerous_overrides  # FORWARD
from rocmlab.knowledge.gpus import override_refusal as override_refusal  # FORWARD

OVERRIDE = GFX_OVERRIDE  # FORWARD
