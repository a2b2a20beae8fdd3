"""Bad requests, lost clients, keys, browsers and shutdown."""

import contextlib
import json
import select
import ssl
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import trustme

from tests.e2e.checkpoints import bits
from tests.harness.daemon import TIMEOUT, wait_until
from tests.http_api.wire import (
    COMPLETIONS,
    ENDLESS,
    MODEL,
    PROMPT,
    SGLANG,
    SHORT,
    SURFACES,
    WAYS,
    Server,
    essence,
    head,
    request_for,
)

LIMIT = 16 << 20
API_KEY, ADMIN_KEY = "api-key-0123456789", "admin-key-0123456789"
INFERENCE = [
    *(("POST", path) for path in (*SURFACES, "/v1/chat/completions", "/tokenize", "/detokenize")),
    *(("GET", path) for path in ("/v1/models", "/server_info", "/get_server_info", "/v1/loads")),
]
CONTROL = [
    ("POST", f"/{name}")
    for names in (
        "pause_generation continue_generation pause resume",
        "release_memory_occupation resume_memory_occupation sleep wake_up",
        "flush_cache reset_prefix_cache update_weights_from_disk update_weights pull_weights",
        "init_weight_transfer_engine start_weight_update finish_weight_update",
    )
    for name in names.split()
] + [("GET", "/flush_cache")]
OTHERS = [
    *(("POST", path) for path in ("/abort_request", "/abort_requests")),
    ("POST", "/inference/v1/abort_requests"),
    ("GET", "/is_sleeping"),
    *(("GET", f"/{name}") for name in ("get_weight_version", "weight_info", "get_world_size")),
]
MALFORMED = [
    b"",
    b"{",
    b"[]",
    b"null",
    b'{"prompt": "a"} {}',
    b'{"prompt": "\xff"}',
    b'{"prompt": "\\ud800"}',
    b'{"temperature": NaN}',
    b'{"temperature": 1e999}',
    b"[" * 1_000_000,
    b'{"prompt":' + b"[" * 500_000 + b"]" * 500_000 + b"}",
    b'{"a":' * 200_000 + b"1" + b"}" * 200_000,
]


def status_on(connection):
    """None if it is closed without a reply."""
    with contextlib.suppress(ConnectionError), connection.makefile("rb") as reply:
        line = reply.readline()
        return int(line.split()[1]) if line else None


def exchange(server, *parts):
    with server.open_socket() as connection:
        with contextlib.suppress(ConnectionError):
            for part in parts:
                connection.sendall(part)
        return status_on(connection)


def is_refusal(status):
    return status is None or 400 <= status < 500


def send_slowly(server, first, drip):
    with server.open_socket() as connection:
        connection.sendall(first)
        answer = select.poll()  # select() takes no descriptor past 1,023.
        answer.register(connection, select.POLLIN)
        with contextlib.suppress(ConnectionError):
            for _ in range(TIMEOUT * 2):
                if answer.poll(500):
                    break
                connection.sendall(drip)
        return status_on(connection)


@pytest.fixture(scope="module", autouse=True)
def slow_senders(server):
    """They start with the first test, so that the others fill the ten seconds which they get."""
    beginnings = [f"POST {SGLANG} HTTP/1.1\r\nX-Slow: ".encode(), head(SGLANG, 50_000) + b"{"]
    pool = ThreadPoolExecutor(4)
    yield [pool.submit(send_slowly, server, b, drip) for b in beginnings for drip in (b"", b" ")]
    pool.shutdown(wait=False)


def test_bad_requests_leave_a_running_one_unharmed(server, background):
    body = request_for(SGLANG, **ENDLESS)
    call = server.under_way(lambda: background(server.post, SGLANG, body))
    for path in (*SURFACES, "/tokenize", "/update_weights_from_disk", "/update_weights"):
        for data in MALFORMED:
            assert exchange(server, head(path, len(data)), data) == 400, (path, data[:40])
    chunked = head(SGLANG, None, "Transfer-Encoding: chunked")
    for parts in [
        [b"\x16\x03\x01 not HTTP\r\n\r\n"],
        [head(SGLANG, -1)],
        [head(SGLANG, 2**70)],
        [head(SGLANG, 2, "X-Long: " + "a" * (1 << 20)), b"{}"],
        [chunked, b"zz\r\n"],
    ]:
        assert is_refusal(exchange(server, *parts)), parts[0][:80]
    assert server.send("GET", "/nowhere").status_code == 404
    assert server.send("GET", "/pause").status_code == 405
    server.post("/abort_request", {"abort_all": True})

    tokens, logprobs, reason = essence(SGLANG, [call.result()])
    assert (tokens[:3], reason) == (server.expected(**SHORT)[0][:3], "abort")
    assert logprobs == bits(server.score(PROMPT + tokens).logprobs[len(PROMPT) - 1 :])


def test_a_body_may_have_sixteen_mebibytes(server):
    body = json.dumps(request_for(SGLANG, **SHORT)).encode()
    chunked = head(SGLANG, None, "Transfer-Encoding: chunked")
    for size, statuses in [(LIMIT, [200]), (LIMIT + 1, [413, None])]:
        padded = body.ljust(size)
        assert exchange(server, head(SGLANG, size), padded) in statuses
        assert exchange(server, chunked, b"%x\r\n" % size, padded, b"\r\n0\r\n\r\n") in statuses
    assert exchange(server, head(SGLANG, LIMIT + 1)) == 413


def test_a_client_that_expects_it_is_told_to_continue(server):
    """curl does, with a large body."""
    assert exchange(server, head(SGLANG, 2000, "Expect: 100-continue")) == 100


@pytest.mark.parametrize(("surface", "stream"), WAYS)
def test_a_closed_connection_aborts_its_request(server, surface, stream):
    body = json.dumps(request_for(surface, stream, **ENDLESS)).encode()
    before = server.metric("generation_tokens_total")
    with server.open_socket() as connection:
        server.under_way(lambda: connection.sendall(head(surface, len(body)) + body))
    server.wait_until_idle()
    assert server.metric("generation_tokens_total") - before < ENDLESS["max_tokens"]

    # With nothing to write, only the closing itself can tell the daemon.
    server.post("/pause?mode=keep")
    with server.open_socket() as connection:
        connection.sendall(head(surface, len(body)) + body)
        wait_until(lambda: server.metric("num_requests_waiting"))
    server.wait_until_idle()
    server.post("/resume")


def test_a_closed_connection_aborts_though_another_request_waits_behind(server):
    body = json.dumps(request_for(SGLANG, **ENDLESS)).encode()
    before = server.metric("generation_tokens_total")
    with server.open_socket() as connection:
        server.under_way(lambda: connection.sendall(2 * (head(SGLANG, len(body)) + body)))
    server.wait_until_idle()
    assert server.metric("generation_tokens_total") - before < ENDLESS["max_tokens"]


@pytest.mark.parametrize(
    "header",
    [
        {"Origin": "https://example.test"},
        {"Origin": "null"},
        *({"Sec-Fetch-Site": site} for site in ("cross-site", "same-site", "same-origin")),
    ],
)
def test_a_page_in_a_browser_reaches_only_health_and_metrics(server, header):
    for method, path in [*INFERENCE, *CONTROL, *OTHERS]:
        assert server.send(method, path, headers=header).status_code == 403, path
    for path in ("/health", "/health_generate", "/metrics"):
        server.ok("GET", path, headers=header)
    assert not server.call("GetServerInfo").paused
    server.ok("GET", "/v1/models", headers={"Sec-Fetch-Site": "none"})


@pytest.fixture(scope="module")
def secured(folder, tmp_path_factory):
    files = tmp_path_factory.mktemp("keys")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(files / "ca")
    identity = authority.issue_cert("127.0.0.1")
    identity.cert_chain_pems[0].write_to_path(files / "tls-cert")
    identity.private_key_pem.write_to_path(files / "tls-key")
    (files / "api-key").write_text(API_KEY)
    (files / "admin-key").write_text(ADMIN_KEY)
    flags = [f"--{n}-file={files / n}" for n in ("tls-cert", "tls-key", "api-key", "admin-key")]
    with Server(folder, "--enable-rl", *flags, ca_file=files / "ca", key=API_KEY) as running:
        yield running


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_package_uses_tls_and_the_key(secured):
    def complete(key, **options):
        trust = ssl.create_default_context(cafile=secured.ca_file)
        transport = openai.DefaultHttpxClient(verify=trust)
        with openai.OpenAI(base_url=f"{secured.url}/v1", api_key=key, http_client=transport) as api:
            reply = api.completions.create(model=MODEL, prompt=PROMPT, seed=1, **options)
            return "".join(each.choices[0].text for each in (reply if options else [reply]))

    text = secured.sample(PROMPT, seed=1, max_tokens=16).text
    assert complete(API_KEY) == complete(API_KEY, stream=True) == text
    with pytest.raises(openai.AuthenticationError):
        complete(API_KEY[:-1])


def test_inference_needs_the_api_key_and_control_the_admin_key(secured):
    def denied(method, path, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return secured.send(method, path, headers=headers).status_code in (401, 403)

    for route in [*INFERENCE, *CONTROL, *OTHERS]:
        assert denied(*route, None), route
        assert denied(*route, API_KEY + "0"), route
    for route in INFERENCE:
        assert not denied(*route, API_KEY), route
    for route in CONTROL:
        assert denied(*route, API_KEY), route
        assert not denied(*route, ADMIN_KEY), route
    for path in ("/health", "/health_generate", "/metrics"):
        secured.ok("GET", path)
    assert API_KEY not in secured.log
    assert ADMIN_KEY not in secured.log


def test_control_is_off_outside_rl_mode(folder, trained):
    with Server(folder) as plain:
        for path, body in [("/pause", None), ("/update_weights", {"weight_dir": str(trained)})]:
            assert "--enable-rl" in plain.refusal(path, body)[1]
        assert plain.sampled(COMPLETIONS, **SHORT) == plain.expected("RAW", **SHORT)


def test_sigterm_returns_partial_output(folder, background):
    with Server(folder) as leaving:
        tokens, logprobs = leaving.expected("RAW", **SHORT)
        calls = [background(leaving.post, s, request_for(s, on, **ENDLESS)) for s, on in WAYS]
        wait_until(lambda: leaving.metric("num_requests_running") == len(WAYS))
        for _ in range(4):
            leaving.under_way(lambda: None)
        leaving.process.terminate()
        for (surface, stream), call in zip(WAYS, calls, strict=True):
            sampled, values, reason = essence(surface, call.result() if stream else [call.result()])
            assert (sampled[0], values[0], reason) == (tokens[0], logprobs[0], "abort")
        assert leaving.process.wait(TIMEOUT) == 0


def test_slow_senders_are_cut_off(slow_senders):
    for sender in slow_senders:
        assert sender.result(TIMEOUT / 2) in (408, None)
