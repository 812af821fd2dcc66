"""A server of asyncio's, which on Windows reads in native code, gets its fix from one request."""

import socket

import pytest

from tests.servers import User, fetch
from tests.waiting import until
from tests.windows.wine import CHECKOUT, EMBEDDED

SERVER = """
import asyncio, sys, torch
model = torch.nn.Linear(4, 4, bias=False).half()
model.weight.data.fill_(128)
async def answer(reader, writer):
    draws = b"/draw" in await reader.readuntil(b"\\r\\n\\r\\n")
    is_right = not draws or model(torch.full((2, 4), 128.0).half()).float().mean().item() < 1e6
    writer.write(b"HTTP/1.0 %d OK\\r\\n\\r\\n1" % (200 if is_right else 500))
    writer.close()
async def main():
    await (await asyncio.start_server(answer, "127.0.0.1", int(sys.argv[1]))).serve_forever()
asyncio.run(main())
"""


@pytest.mark.timeout(1200)  # the first to run installs the lab
def test_a_server_gets_a_fix_from_one_request(windows):
    (windows.home / "serve.py").write_text(SERVER, encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    user = User(lambda url: until(lambda: fetch(url), 600) and fetch(f"{url}/draw"))
    user(f"http://127.0.0.1:{port}")
    rocmlab = CHECKOUT / ".venv/Scripts/rocmlab.exe"
    said = windows.run(rocmlab, "investigate", "serve.py", "--python", EMBEDDED, "--", port, status=1)
    assert "The fix is proven. With it serve.py finished the same work" in " ".join(said.split()), said
    assert user.replies == [None]
