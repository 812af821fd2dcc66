"""A folder that passes for ComfyUI. Its VAE overflows float16, and so it draws a black picture."""

from tests.pythons import application
from tests.servers import PROMPT, write_server

WORKFLOW = {
    "1": {"class_type": "VAELoader", "inputs": {"vae_name": "zebulon.safetensors"}},
    "2": {"class_type": "CLIPTextEncode", "inputs": {"text": PROMPT}},
    "3": {"class_type": "VAEDecode", "inputs": {"vae": ["1", 0]}, "_meta": {"title": "Quixote decoder"}},
}
_MODEL = """
import sys, types, torch
from PIL import Image
from comfy_execution.utils import current_executing_context
class Decoder(torch.nn.Module):
    def forward(self, latent):
        return latent / (latent * latent).mean().sqrt()
def draw(request):
    current_executing_context.set(types.SimpleNamespace(node_id="3"))
    latent = torch.full((4,), 900.0, dtype=torch.float32 if "--fp32-vae" in sys.argv else torch.float16)
    Image.new("L", (64, 64), round(100 * Decoder()(latent).mean().item())).save("last.png")
    return {}
"""
_RUNNING_NODE = "import contextvars; current_executing_context = contextvars.ContextVar('node')"


def write_comfyui(folder):
    (application(folder) / "comfy/cli_args.py").write_text('parser.add_argument("--fp32-vae")')
    (folder / "comfy_execution").mkdir()
    (folder / "comfy_execution/utils.py").write_text(_RUNNING_NODE)
    script = write_server(_MODEL, folder / "main.py")
    script.write_text(script.read_text().replace('"up": True', '"queue_remaining": 0'))
    return folder
