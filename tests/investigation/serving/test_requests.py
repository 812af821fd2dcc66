"""A server's requests are recorded once and sent again. No server here imports torch."""

import base64
import io
import json
import socket
import sys
import textwrap
import time
import webbrowser
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from rocmlab.engine.stop import Stop
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import program_of
from rocmlab.investigation.program.run import Watch, run_program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits, Supervision
from rocmlab.investigation.serving import server
from rocmlab.investigation.serving.client import GaveUp, ServerClient, loopback_address
from rocmlab.investigation.serving.exchange import Exchange
from rocmlab.investigation.serving.pictures import last_picture
from rocmlab.investigation.serving.tape import Tape
from rocmlab.investigation.serving.workload import Workload
from rocmlab.knowledge.applications import applications
from rocmlab.model.errors import LabError
from rocmlab.worker import traffic
from tests.programs import CACHE, COUNT
from tests.servers import ASKS, PROMPT, THREADED, User, fetch

SEEN = f"{COUNT}def seen(text): open('{CACHE}/seen', 'a').write(f'{{n}} {{text}}\\n')\n"


def seen(run):
    lines = Path(CACHE, "seen").read_text().splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{run} ")]


class Served:
    def __init__(self, source, stack, **options):
        Path("server.py").write_text(source, encoding="utf-8")
        self.program = program_of("server.py", **options).under(sys.executable)
        self.session = stack.enter_context(Session(self.program))

    def by_user(self, user, is_up=lambda run: True):
        def until_done(run):
            if run.serves and not user.threads and is_up(run):
                user(run.server.url)
            return "finished its request" if run.server.is_done and user.results else ""

        return run_program(
            self.program, Change(), Limits(60, 60), Watch(until=until_done), self.session, Stop()
        )

    def by_itself(self, watch=None, limit=60):
        return run_program(self.program, Change(), Limits(60, limit), watch, self.session, Stop())


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("REST_S", "REST_UNKNOWN_S", "START_REST_S"):  # these servers do all their work in a request
        monkeypatch.setattr(server, name, 0.1)
    with ExitStack() as stack:
        yield lambda source, **options: Served(source, stack, **options)


def threaded(model):
    return THREADED.replace("{model}", SEEN.replace(COUNT, "") + textwrap.dedent(model))


JOBS = f"""{SEEN}
import json, secrets, socket, uvicorn
job, cookie = "job-1" + secrets.token_hex(4), "c-1" + secrets.token_hex(4)
async def app(scope, receive, send):
    body, headers = (await receive())["body"], dict(scope["headers"])
    is_right = headers[b"host"].decode() == f"127.0.0.1:{{port}}"
    if scope["path"] != "/start":
        is_right &= scope["path"] == f"/{{job}}" and headers[b"cookie"] == f"s={{cookie}}".encode()
    seen(f"{{scope['method']}} {{is_right}} {{body.decode().replace(job, 'JOB')}}")
    await send(dict(type="http.response.start", status=200, headers=[("set-cookie", f"s={{cookie}}; a=b")]))
    await send(dict(type="http.response.body", body=json.dumps(dict(job=job, cookie=cookie)).encode()))
listener = socket.socket(); listener.bind(("127.0.0.1", 0)); port = listener.getsockname()[1]
uvicorn.Server(uvicorn.Config(app, loop="LOOP", lifespan="off")).run([listener])
"""


@pytest.mark.parametrize("loop", ["asyncio", *(["uvloop"] if sys.platform != "win32" else [])])
def test_requests_are_sent_again_with_the_new_port_ids_and_cookies(serve, loop):
    def act(url):
        reply = fetch(f"{url}/start", {"prompt": PROMPT})
        fetch(f"{url}/{reply['job']}", {"of": reply["job"]}, Cookie=f"s={reply['cookie']}")

    served = serve(JOBS.replace("LOOP", loop))
    assert served.by_user(User(act)).end.finished
    again = served.by_itself()
    assert seen(2) == seen(1) == [f'POST True {{"prompt": "{PROMPT}"}}', 'POST True {"of": "JOB"}']
    assert (again.end.finished, again.end.failure, again.end.message) == (True, "", "finished its requests")


def test_a_protocol_of_its_own_is_sent_again_turn_by_turn(serve, monkeypatch):
    source = f"""{SEEN}
import socket
server = socket.create_server(("127.0.0.1", 0))
while True:
    with server.accept()[0] as client:
        while data := client.recv(100):
            seen(data.decode()); client.sendall(b"ok")
"""

    def act(url):
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
            for word in (b"\x01load", b"\x01draw"):
                connection.sendall(word)
                connection.recv(2)

    monkeypatch.setattr(Workload, "worked_between", lambda self, start, end=None: end is not None)
    served = serve(source)
    served.by_user(User(act))
    assert served.by_itself().end.finished and seen(2) == ["\x01load", "\x01draw"]


def test_a_connection_is_followed_when_asyncio_hands_it_over(serve):
    source = f"""{SEEN}
import asyncio
class Messages(asyncio.Protocol):
    def data_received(self, data):
        seen(data.decode()); self.transport.write(b"ok")
class Http(asyncio.Protocol):
    def connection_made(self, transport):
        Messages.transport = transport
    def data_received(self, data):
        Messages.transport.set_protocol(Messages())
        Messages.transport.write(b"HTTP/1.1 101 OK\\r\\n\\r\\n")
async def main():
    await (await asyncio.get_running_loop().create_server(Http, "127.0.0.1", 0)).serve_forever()
asyncio.run(main())
"""

    def act(url):
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
            for data in (b"POST /join HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\n\r\n", b"\x01draw"):
                connection.sendall(data)
                connection.recv(100)

    served = serve(source)
    served.by_user(User(act))
    assert served.by_itself().end.finished and seen(2) == ["\x01draw"]


def test_its_own_requests_and_its_start_up_errors_are_not_the_users(serve):
    served = serve(
        threaded("""
        import http.server, threading, urllib.request
        def draw(request):
            seen(request["prompt"]); print("drawing", request["prompt"], flush=True)
            return {}
        usual = http.server.HTTPServer.server_activate
        def warm_up(self):
            usual(self)
            try: raise OSError("a plug-in is broken")
            except OSError: traceback.print_exc()
            url = f"http://127.0.0.1:{self.server_address[1]}"
            threading.Thread(target=urllib.request.urlopen, args=(url, b'{"prompt": "warm"}')).start()
        http.server.HTTPServer.server_activate = warm_up
        """)
    )
    # The line in the access log comes last.
    first = served.by_user(
        User(),
        is_up=lambda run: (
            run._printed_before_requests[0] == run.streams[0].size and b'" 200' in run.streams[0].tail
        ),
    )
    assert [json.loads(sent.exchange.request.body) for sent in served.session.recording.requests] == [
        {"prompt": PROMPT}
    ]
    assert (
        not first.end.failure and "a plug-in is broken" in first.notes[0] and "plug-in" not in first.end.log
    )
    assert "drawing REDACTED" in first.end.stdout and PROMPT not in repr(first) + repr(
        served.session.recording
    )


def test_a_failure_that_only_the_reply_shows_and_a_refusal_are_no_pass(serve):
    model = "def draw(request):\n    return {}"
    source = threaded(model).replace("self.reply(200, draw(request))", "self.reply([500, 403][n - 1], {})")
    served = serve(source)
    first, second = served.by_user(User()), served.by_itself()
    assert (first.end.failure, first.end.message) == ("error", "answered POST /draw with the error 500")
    assert (second.end.finished, second.end.unchecked) == (False, "it refused POST /draw this time, with 403")


def test_a_request_that_is_never_answered_is_a_hang(serve):
    served = serve(threaded("def draw(request):\n    time.sleep(1000 * (n - 1))\n    return {}"))
    served.by_user(User())
    assert served.by_itself(Watch(), limit=1).end.failure == "timeout"


def test_the_request_command_gets_the_address_and_its_verdict_counts(serve):
    Path("ask.py").write_text(
        "import os, sys, urllib.request as web\n"
        "sys.exit(web.urlopen(os.environ['ROCMLAB_URL'], b'{}').read() != b'1' and 'not one')"
    )
    served = serve(threaded("draw = lambda request: n"), request="python ask.py")
    good, bad = served.by_itself(), served.by_itself()
    assert (good.end.finished, good.end.failure) == (True, "")
    assert bad.end.failure == "wrong" and bad.end.reason.endswith("not one")


def test_the_rest_after_its_work_is_no_part_of_a_servers_time(serve, monkeypatch):
    monkeypatch.setattr(server, "REST_UNKNOWN_S", 0.5)
    served, real = serve(threaded("draw = dict"), request=ASKS), Supervision._update

    def as_if_it_had_rested_long(run, child):
        real(run, child)
        if run.seconds_after_work:
            run.start, run._seen_time = run.now - 100, run._seen_time + 100

    monkeypatch.setattr(Supervision, "_update", as_if_it_had_rested_long)
    assert served.by_itself().end.message == "finished its requests"


def test_a_request_command_that_gives_no_work_is_the_users_mistake(serve):
    served = serve(threaded("draw = dict"), request="python -c \"raise SystemExit('wrong address')\"")
    with pytest.raises(LabError, match=r"was given no work.*wrong address"):
        served.by_itself()


def test_the_browser_is_opened_once_and_by_the_lab(serve, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    served = serve(threaded("import webbrowser; webbrowser.open_new_tab('http://127.0.0.1:1/'); draw = dict"))
    served.by_user(User())
    served.by_itself()
    assert opened == ["http://127.0.0.1:1/"]


@pytest.mark.quick
def test_nothing_is_sent_to_a_port_that_another_program_holds(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        with pytest.raises(GaveUp):
            ServerClient(Tape(tmp_path)).connect(stranger.getsockname(), time.monotonic() + 0.1)
        with stranger.accept()[0] as connection:
            assert connection.recv(100) == b""


@pytest.mark.quick
@pytest.mark.parametrize(
    ("host", "reached"),
    [
        ("0.0.0.0", "127.0.0.1"),
        ("::", "::1"),
        ("127.0.0.2", "127.0.0.2"),
        ("192.0.2.1", None),
        ("fe80::1%1", None),
    ],
)
def test_requests_go_only_to_loopback(host, reached):
    assert loopback_address(host, 80) == (reached and (reached, 80))


def png(colour, **options):
    file = io.BytesIO()
    Image.new("RGB", (600, 300), colour).save(file, "PNG", **options)
    return file.getvalue()


@pytest.mark.quick
def test_the_last_picture_is_read_from_a_reply_or_a_file_without_its_prompt(tmp_path):
    body = json.dumps({"images": [base64.b64encode(png(colour)).decode() for colour in ("red", "black")]})
    exchange = Exchange(80, 1000, start=5)
    exchange.add_request(b"POST /txt2img HTTP/1.1\r\nHost: x\r\n\r\n", 5)
    exchange.add_reply(f"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{body}".encode(), 6)
    exchange.close()
    assert last_picture([], [exchange], since=5).is_black and not last_picture([], [exchange], since=7)

    about = PngImagePlugin.PngInfo()
    about.add_text("prompt", PROMPT)
    (tmp_path / "night.png").write_bytes(png((0, 0, 9), pnginfo=about))
    (tmp_path / "cut.png").write_bytes(png("red")[:60])
    picture = last_picture([*tmp_path.iterdir(), tmp_path / "deleted.png"], [exchange], since=5)
    assert (picture.is_black, picture.size) == (False, (600, 300)) and PROMPT.encode() not in picture.png

    (today := tmp_path / "outputs" / "today").mkdir(parents=True)
    (today / "black.png").write_bytes(png("black"))
    assert last_picture([tmp_path / "outputs"], [], since=5).is_black  # the undo log has only the new folder


def test_a_websockets_messages_count_as_the_request_that_opened_it(tmp_path):
    records = [
        (traffic.OPENED, traffic.PORTS.pack(80, 1000)),
        (traffic.RECEIVED, b"GET /queue/join HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\n\r\n"),
        (traffic.SENT, b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n\x81\x01?"),
        (traffic.RECEIVED, b"\x81\x81first"),
        (traffic.SENT, b"\x81\x01?"),
        (traffic.RECEIVED, b"\x81\x81second"),
    ]
    with (tmp_path / "tape").open("wb") as file:
        for at, (kind, data) in enumerate(records):
            file.write(traffic.HEADER.pack(100 + at, kind, 0, len(data)) + data)
    workload = Workload(Tape(tmp_path), applications()["a1111"].server)
    workload.tape.read()
    sent = [request.exchange for request in workload.recording([80], is_whole=True).requests]
    assert [(exchange.status, exchange.raw) for exchange in sent[1:]] == [
        (0, b"\x81\x81first"),
        (0, b"\x81\x81second"),
    ]
    assert sent[0].status == 101 and not workload.awaited
