from rocmlab.knowledge.gfx_override import OVERRIDE as OVERRIDE  # FORWARD
from rocmlab.knowledge.gfx_override import dangerous_overrides, override_refusal

dangerous = dangerous_overrides  # FORWARD
refusal = override_refusal  # FORWARD
