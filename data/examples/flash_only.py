"""A layer that insists on flash attention, as many model repositories do, where flash cannot take the call.

On a GPU flash declines float32, and on a CPU it declines dropout. Many Radeon builds have no flash at all.
"""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.manual_seed(0)
x = torch.randn(2, 4, 128, 64, device="cuda" if torch.cuda.is_available() else "cpu")
with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
    y = torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
print(f"deviation {y.std():.3f}")
