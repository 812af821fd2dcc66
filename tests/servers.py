"""Stand-in servers, and a user who makes one request."""

import json
import threading
import urllib.error
import urllib.request
from pathlib import Path

from tests.programs import COUNT

# `{model}` defines `draw(request)`, which returns a reply as a dict. Its errors are printed, and it goes on.
THREADED = f"""{COUNT}
import json, time, traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
{{model}}
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {{"up": True}})
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            self.reply(200, draw(request))
        except Exception:
            traceback.print_exc()
            self.reply(500, {{}})
    def reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status); self.send_header("Content-Length", str(len(data))); self.end_headers()
        self.wfile.write(data)
ThreadingHTTPServer(("127.0.0.1", 0), Handler).serve_forever()
"""
PROMPT = "my own lighthouse at dusk"
ASKS = "python -c \"import os, urllib.request as web; web.urlopen(os.environ['ROCMLAB_URL'], b'{}')\""
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_server(model, name="server.py"):
    Path(name).write_text(THREADED.replace("{model}", model), encoding="utf-8")
    return name


def fetch(url, body=None, **headers):
    """Return a reply's JSON, or None if the server failed. With a body, the request is a POST."""
    data = None if body is None else json.dumps(body).encode()
    try:
        with _NO_PROXY.open(urllib.request.Request(url, data, headers), timeout=200) as reply:
            return json.load(reply)
    except OSError:
        return None


class User:
    """Does `act(url)` in the background, each time that a server waits for its user."""

    def __init__(self, act=lambda url: fetch(f"{url}/draw", {"prompt": PROMPT})):
        self.act, self.results, self.threads = act, [], []

    def __call__(self, url):
        if url:
            self.threads.append(threading.Thread(target=lambda: self.results.append(self.act(url))))
            self.threads[-1].start()

    @property
    def replies(self):
        for thread in self.threads:
            thread.join()
        return self.results
