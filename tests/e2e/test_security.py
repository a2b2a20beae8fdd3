"""TLS, the API key, and what stays out of the log."""

import codecs
import subprocess

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.calls import LONG, PROMPT, refusal
from tests.harness.daemon import BIN, Daemon, clean_environment, http_get

KEY = "s3cret-Key_0123456789"
REQUESTS = {
    "Generate": {"prompt_token_ids": PROMPT},
    "GenerateStream": {"prompt_token_ids": PROMPT},
    "Score": {"token_ids": PROMPT},
    "Trace": {"token_ids": PROMPT},
    "Abort": {"request_id": "a"},
    "Tokenize": {},
    "Detokenize": {},
    "GetServerInfo": {},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("credentials")
    authority = trustme.CA()
    identity = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.private_key_pem.write_to_path(folder / "other.key")
    identity.cert_chain_pems[0].write_to_path(folder / "server.pem")
    identity.private_key_pem.write_to_path(folder / "server.key")
    (folder / "api.key").write_text(KEY + "\n")
    (folder / "empty").write_text("\n")
    (folder / "two.keys").write_text(f"{KEY}\n{KEY}\n")
    return folder


@pytest.fixture(scope="module")
def secured(checkpoint, files):
    flags = [
        f"--tls-cert-file={files}/server.pem",
        f"--tls-key-file={files}/server.key",
        f"--api-key-file={files}/api.key",
    ]
    with Daemon(checkpoint("llama"), *flags, ca_file=files / "ca.pem", key=KEY) as running:
        yield running


def test_both_ports_speak_tls_alone(secured):
    assert len(secured.sample(PROMPT, **LONG).token_ids) == 30
    assert secured.get("/health") == (200, "SERVING\n")
    plain = grpc.insecure_channel(secured.address)
    assert refusal(secured.start("GetServerInfo", channel=plain))[0] == grpc.StatusCode.UNAVAILABLE
    with pytest.raises(ConnectionError):
        http_get(f"http://{secured.http_address}/health")


@pytest.mark.parametrize("key", [None, KEY[:-1], KEY + "0", KEY.lower()])
def test_every_rpc_needs_the_key_and_health_does_not(secured, monkeypatch, key):
    assert set(secured.methods) == set(REQUESTS)
    monkeypatch.setattr(secured, "key", key)
    for rpc, fields in REQUESTS.items():
        code, _ = refusal(secured.start(rpc, **fields), streamed=rpc == "GenerateStream")
        assert code == grpc.StatusCode.UNAUTHENTICATED, rpc
    reply = health_pb2_grpc.HealthStub(secured.channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    assert KEY[:8] not in secured.log + secured.get("/metrics")[1]


def test_the_command_line_client_uses_both(secured, files):
    def info(*flags):
        command = [BIN / "lockstep", "info", "--server", secured.address, *flags]
        return subprocess.run(command, capture_output=True, text=True, env=clean_environment())

    trust = f"--tls-ca-file={files}/ca.pem"
    assert "llama" in info(trust, f"--api-key-file={files}/api.key").stdout
    assert "API key" in info(trust).stderr


@pytest.mark.parametrize("saved", [KEY.encode(), codecs.BOM_UTF8 + f" {KEY}\r\n\r\n".encode()])
def test_a_key_file_may_be_saved_by_any_editor(checkpoint, tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)
    with Daemon(checkpoint("llama"), f"--api-key-file={tmp_path}/key", key=KEY) as daemon:
        assert daemon.call("GetServerInfo").model_type == "llama"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--api-key-file=absent"], "--api-key-file"),
        (["--api-key-file=empty"], "--api-key-file"),
        (["--api-key-file=two.keys"], "--api-key-file"),
        (["--tls-cert-file=server.pem"], "--tls-key-file"),
        (["--tls-cert-file=api.key", "--tls-key-file=server.key"], "--tls-cert-file"),
        (["--tls-cert-file=server.pem", "--tls-key-file=other.key"], "--tls-key-file"),
    ],
)
def test_bad_credentials_stop_start_up(checkpoint, files, flags, named):
    command = [BIN / "lockstepd", "--model", checkpoint("llama"), "--port=0", *flags]
    result = subprocess.run(
        command, cwd=files, capture_output=True, text=True, env=clean_environment(), timeout=60
    )
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert named in line
    assert KEY not in line


def test_requests_leave_nothing_in_the_log(text_daemon):
    before = text_daemon.log
    text_daemon.call("Generate", prompt="a private prompt", sampling={"max_tokens": 2})
    refusal(text_daemon.start("Generate", prompt="a private prompt", sampling={"n": 0}))
    assert text_daemon.log == before
