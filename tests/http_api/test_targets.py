"""What a request is addressed to: its path, its query and its Host header."""

import http.client
import json

import pytest

from tests.harness.daemon import TIMEOUT
from tests.http_api.test_guards import CONTROL, INFERENCE, LIMIT, OTHERS
from tests.http_api.wire import ENDLESS, SGLANG, Server, essence, request_for

ROUTES = [*INFERENCE, *CONTROL, *OTHERS, ("GET", "/health"), ("GET", "/metrics")]


def verbatim(server, method, target, **headers):
    """The status, the error's message and the headers. `requests` would normalise the target."""
    port = int(server.http_address.rpartition(":")[2])
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    connection.request(method, target, headers=headers)
    with connection.getresponse() as reply:
        body = reply.read()
    connection.close()
    if reply.status == 200:
        return 200, "", reply.headers
    assert reply.headers["Content-Type"] == "application/json"
    error = json.loads(body)["error"]
    assert error["code"] == reply.status
    return reply.status, error["message"], reply.headers


def test_every_route_refuses_an_unknown_query_key(server):
    for method, path in ROUTES:
        status, message, _ = verbatim(server, method, f"{path}?mod=keep")
        assert (status, '"mod"' in message) == (400, True), path
    assert not server.call("GetServerInfo").paused


@pytest.mark.parametrize(
    ("method", "target", "words"),
    [
        ("POST", "/pause?Mode=keep", "takes clear_cache, mode, wait_for_inflight_requests"),
        ("POST", "/pause?mode=keep&%6dode=abort", "mode more than once"),
        ("POST", "/pause?mode=ke+ep", '"ke ep"'),
        ("POST", "/pause?mode=keep%26clear_cache=1", '"keep&clear_cache=1"'),
        ("POST", "/pause?mode=%256Beep", '"%6Beep"'),
        *(
            ("POST", f"/pause?mode=keep{end}", "two hex digits")
            for end in ("%", "%6", "%6z", "%-1")
        ),
        ("POST", "/pause?%ff%0a=1", "the query has the key"),
        ("GET", "/v1/loads?format=prometheus", "only json"),
    ],
)
def test_a_faulty_query_is_named_and_changes_nothing(server, method, target, words):
    status, message, _ = verbatim(server, method, target)
    assert (status, words in message) == (400, True), message
    assert not server.call("GetServerInfo").paused


def test_an_encoded_query_means_what_the_plain_one_does(server, background):
    call = server.under_way(lambda: background(server.post, SGLANG, request_for(SGLANG, **ENDLESS)))
    assert verbatim(server, "POST", "/p%61use?%6dode=%6Beep")[0] == 200
    assert server.call("GetServerInfo").paused
    server.under_way(lambda: server.post("/resume"))
    server.post("/abort_request", {"abort_all": True})
    assert essence(SGLANG, [call.result()])[2] == "abort"


def test_the_keys_that_vllm_and_sglang_take_are_accepted(server):
    for method, target in [
        ("POST", "/pause?wait_for_inflight_requests=True&clear_cache=False"),
        ("POST", "/sleep?level=1&mode=keep&reset_connector=false"),
        ("POST", "/wake_up?tags=weights&tags=kv%5Fcache&tags=scheduling"),
        ("POST", "/resume?"),
        ("POST", "/reset_prefix_cache?reset_running_requests=true&reset_external=true"),
        ("GET", "/flush_cache?timeout=30"),
        ("GET", "/server_info?config_format=json"),
        ("GET", "/get_world_size?include_dp=true"),
        ("GET", "/v1/loads?include=core%2Cmemory&dp_rank=0&format=json"),
    ]:
        assert verbatim(server, method, target)[:2] == (200, ""), target


def test_a_loopback_port_answers_to_no_name_that_a_web_page_can_own(server):
    for method, path in ROUTES:
        status, message, _ = verbatim(server, method, path, Host="page.test:8000")
        assert (status, "page.test" in message) == (403, True), path
    for host in ("localhost.page.test", "127.0.0.1.page.test:80", "notlocalhost", "[page.test]"):
        assert verbatim(server, "GET", "/v1/models", Host=host)[0] == 403, host
    for host in ("localhost", "LocalHost.:9", "a.localhost:80", "127.0.0.1:1", "[::1]:80", "[::1]"):
        assert verbatim(server, "GET", "/v1/models", Host=host)[0] == 200, host


def test_a_port_beyond_loopback_answers_to_any_name(folder, tmp_path):
    (tmp_path / "key").write_text("key")
    with Server(folder, "--host=0.0.0.0", f"--api-key-file={tmp_path}/key") as exposed:
        assert verbatim(exposed, "GET", "/health", Host="rollout-3:30000")[0] == 200


def test_errors_that_reach_no_route_are_json_too(server):
    assert verbatim(server, "GET", "/nowhere")[:2] == (404, 'there is no route "/nowhere"')
    status, message, headers = verbatim(server, "GET", SGLANG)
    assert (status, message, headers["Allow"]) == (405, "this route takes POST or PUT", "POST, PUT")
    assert verbatim(server, "POST", SGLANG, **{"Content-Length": str(LIMIT + 1)})[0] == 413
