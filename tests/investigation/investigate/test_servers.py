"""A server's user makes a request, presses Stop, and makes it again after each restart."""

import socket
import textwrap
from pathlib import Path

import pytest

from rocmlab.lab.investigation_form import investigation_form
from tests.ops.planting import around_kernel
from tests.programs import CACHE, COUNT
from tests.waiting import until

SERVER = f"""{COUNT}
import pathlib, socket, threading, time, traceback, torch
{{model}}
def answer(client):
    with client, torch.inference_mode():
        try:
            client.sendall(str(draw()).encode())
        except Exception:
            traceback.print_exc()
server = socket.create_server(("127.0.0.1", 0))
pathlib.Path("{CACHE}/new").write_text(str(server.getsockname()[1]))
os.rename("{CACHE}/new", "{CACHE}/port")
while True:
    threading.Thread(target=answer, args=server.accept()[:1]).start()
"""
GELU = "def draw():\n    return torch.nn.functional.gelu(torch.full((4, 4), 9.0)).mean().item()"


class User:
    def __init__(self, model):
        Path("server.py").write_text(SERVER.replace("{model}", textwrap.dedent(model)), encoding="utf-8")
        self.form = investigation_form("server.py", out="out", shrink_seconds=1, device="cpu")
        self.status, self.port = self.form.screen.status, Path(CACHE, "port")
        self.form.start()

    def waits_for_the_server(self):
        """Return whether it has started again, or else the investigation has ended."""
        until(
            lambda: (self.port.exists() and "Make it do" in self.status.line.value) or not self.form.running,
            200,
        )
        return self.form.running

    def requests(self):
        port = int(self.port.read_text())
        self.port.unlink()
        with socket.create_connection(("127.0.0.1", port)) as client:
            return client.recv(100).decode()

    def stops(self):
        self.status.cancel.click()

    def repeats_the_request(self):
        """Return each reply, until the investigation ends."""
        replies = []
        while self.waits_for_the_server():
            replies.append(self.requests())
        return replies

    def answer(self):
        until(lambda: not self.form.running, 200)
        return self.form.investigation


@pytest.fixture
def user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []

    def start(model):
        started.append(User(model))
        assert started[-1].waits_for_the_server()
        return started[-1]

    yield start
    for person in started:
        until(lambda person=person: person.stops() or not person.form.running)


TWO_OVERFLOWS = """
    class Block(torch.nn.Module):
        def forward(self, x):
            return x / (x * x).mean().sqrt()
    model = torch.nn.ModuleDict({"first": Block(), "second": Block()})
    def draw():
        x = torch.full((4,), 900.0).half()
        y = model["first"](x)
        time.sleep(1.5)  # a real decoder takes seconds
        return (y + model["second"](x)).mean().item()
"""


def test_a_request_is_finished_so_that_its_second_overflow_is_mended_too(user):
    person = user(TWO_OVERFLOWS)
    assert person.requests() == "0.0"
    person.stops()
    replies = person.repeats_the_request()
    found = person.answer()
    assert (found.outcome, found.workaround.proven, replies[-1]) == ("overflow", True, "2.0")
    assert "finished the same work" in found.workaround.evidence


def test_an_error_that_it_only_prints_is_the_failure(user, plant):
    plant(around_kernel("gelu.default", "raise RuntimeError('HIP error: invalid argument')"))
    person = user(GELU)
    assert person.requests() == ""
    person.stops()
    assert person.repeats_the_request() == ["9.0"]
    found = person.answer()
    assert (found.outcome, found.culprit.op, found.workaround.proven) == ("kernel", "aten.gelu.default", True)


def test_stop_after_the_trial_that_draws_the_picture_gives_the_fix(user, plant):
    plant(around_kernel("gelu.default", "os.abort()"))
    person = user(GELU)
    assert person.requests() == ""
    assert person.waits_for_the_server() and person.requests() == "9.0"
    person.stops()
    found = person.answer()
    assert found.workaround.proven and "fixed.py" in found.files


def test_without_the_request_a_change_is_not_tested(user, plant):
    plant(around_kernel("gelu.default", "y.mul_(2)"))
    person = user(GELU)
    assert person.requests() == "18.0"
    person.stops()
    assert person.waits_for_the_server()
    person.stops()
    found = person.answer()
    assert (found.outcome, found.workaround, found.fault.failed) == ("kernel", None, ())
    assert found.fault.untested


@pytest.mark.parametrize(
    ("requests", "outcome", "state"), [(1, "healthy", "pass"), (0, "unknown", "incomplete")]
)
def test_a_sound_server_is_healthy_only_once_it_has_done_some_work(user, requests, outcome, state):
    person = user(f"torch.ones(2).exp()\n{GELU}")
    assert [person.requests() for _ in range(requests)] == ["9.0"] * requests
    person.stops()
    found = person.answer()
    assert (found.outcome, found.state, found.run.state) == (outcome, state, state), found
