"""Replies that their clients do not read count against --max-total-output-mb."""

import contextlib
import json
import socket

import grpc
import pytest

from tests.e2e.calls import refusal
from tests.harness.daemon import TIMEOUT, wait_until
from tests.http_api.wire import COMPLETIONS, Server, head

LIMIT_MB = 20
# Each of these replies has 12 to 14 MB, of which the kernel's buffers take no more than half.
TEXT = {"prompt": "z" * 3_500_000}
ECHOES = {"prompt": [100] * 1500, "n": 2000, "max_tokens": 1, "return_token_ids": True}


@pytest.fixture(scope="module")
def limited(folder):
    with Server(folder, f"--max-total-output-mb={LIMIT_MB}") as running:
        yield running


@contextlib.contextmanager
def unread(server, path, body):
    """Sends a request, and reads no more than the status of its reply."""
    data = json.dumps(body).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(TIMEOUT)
        connection.connect(("127.0.0.1", int(server.http_address.rpartition(":")[2])))
        connection.sendall(head(path, len(data)) + data)
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        yield


@pytest.mark.parametrize(("path", "body"), [(COMPLETIONS, ECHOES), ("/tokenize", TEXT)])
def test_an_unread_reply_takes_the_room_of_the_next_until_its_client_goes(limited, path, body):
    def status():
        return limited.send("POST", path, json=body).status_code

    with unread(limited, COMPLETIONS, ECHOES):
        code, text = limited.refusal(path, body)
        assert (code, "--max-total-output-mb" in text) == (429, True), text
        limited.post(COMPLETIONS, {"prompt": [100], "max_tokens": 1})
    wait_until(lambda: status() == 200)


def test_grpc_and_http_share_the_limit(limited):
    with unread(limited, COMPLETIONS, ECHOES):
        code, message = refusal(limited.start("Tokenize", text=TEXT["prompt"]))
        assert code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "--max-total-output-mb" in message
