"""The Dockerfile, the compose file and the Kubernetes manifest, held to the real daemon."""

import os
import re
import signal
import subprocess
import sys

import pytest
import requests
import trustme
import yaml

from tests.harness.daemon import BIN, ROOT, Daemon, clean_environment, wait_until

DEPLOY = ROOT / "deploy"
BUILD_STAGE, _, RUNTIME_STAGE = (DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")
COMPOSE_FILE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
COMPOSE = COMPOSE_FILE["services"]["lockstepd"]
SERVICE, DEPLOYMENT = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]

IMAGE_ENV = dict(re.findall(r"^(?:ENV| +) (LOCKSTEP_\w+)=(\S+)", RUNTIME_STAGE, re.MULTILINE))
POD_ENV = IMAGE_ENV | {entry["name"]: entry["value"] for entry in CONTAINER["env"]}
COMPOSE_ENV = IMAGE_ENV | {
    name: re.sub(r"\$\{\w+:-(.*)\}", r"\1", value) for name, value in COMPOSE["environment"].items()
}
CLOSING_SECONDS = 5  # kShutdownGrace, in server/grpc/grpc_server.cc


def lockstepd(*flags):
    command = [BIN / "lockstepd", *flags]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment())


def test_every_variable_and_flag_is_the_daemons():
    flags = set(re.findall(r"--[a-z][a-z0-9-]*", lockstepd("--help").stdout))
    variables = {"LOCKSTEP_" + flag[2:].upper().replace("-", "_") for flag in flags}
    names = ["compose.yaml", "kubernetes.yaml", "kubernetes-two-hosts.yaml", "healthcheck.sh"]
    text = "\n".join([RUNTIME_STAGE, *((DEPLOY / name).read_text() for name in names)])
    variables |= set(re.findall(r"^ARG (\w+)", RUNTIME_STAGE, re.MULTILINE))  # only while building
    assert set(re.findall(r"\b(?:LOCKSTEP|FD)_\w+", text)) - variables == {"FD_ENABLE_RL"}

    arguments = re.findall(r"^(?:ENTRYPOINT|CMD) .*", RUNTIME_STAGE, re.MULTILINE)
    arguments += [COMPOSE.get("entrypoint"), COMPOSE.get("command")]
    arguments += [CONTAINER.get("command"), CONTAINER.get("args")]
    assert set(re.findall(r"--[\w-]+", str(arguments))) <= flags


def test_every_variable_of_the_build_stage_is_a_cmake_option():
    options = re.findall(r"(?:option|set)\((LOCKSTEP_\w+)", (ROOT / "CMakeLists.txt").read_text())
    assert set(re.findall(r"LOCKSTEP_\w+", BUILD_STAGE)) <= set(options)


@pytest.mark.parametrize(
    ("cuda", "libraries", "absent"),
    [
        ("ON", "libcublasLt.so.13 libnccl.so.2", None),
        ("ON", "libcublasLt.so.13", "libnccl.so.2"),
        ("ON", "libcudart.so.13 libnccl.so.2", "libcublasLt.so"),
        ("OFF", "", None),
    ],
)
def test_a_cuda_image_does_not_build_without_cublaslt_and_nccl(cuda, libraries, absent):
    check = re.findall(r"^RUN (.*)", RUNTIME_STAGE.replace("\\\n", ""), re.MULTILINE)[0]
    assert "apt-get" not in check
    script = f"LOCKSTEP_CUDA={cuda}; ldconfig() {{ echo {libraries}; }}; {check}"
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert done.returncode == (1 if absent else 0)
    assert re.findall(r"has no (\S+):", done.stderr) == ([absent] if absent else [])


def test_the_build_context_has_every_folder_that_cmake_reads():
    kept = re.findall(r"^!(\S+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    # The tests' folder is added under a condition, and so is indented.
    read = re.findall(
        r"^(?:add_subdirectory|include)\((\w+)", (ROOT / "CMakeLists.txt").read_text(), re.MULTILINE
    )
    assert "server" in read
    assert set(read) <= set(kept)


@pytest.mark.parametrize("env", [COMPOSE_ENV, POD_ENV], ids=["compose", "kubernetes"])
def test_the_daemon_takes_the_values_and_serves_in_rl_mode(env, tiny_model, tmp_path):
    (tmp_path / "key").write_text("key")
    (tmp_path / "admin").write_text("admin")
    # A variable's value is checked even when a flag replaces it.
    flags = ["--load-format=dummy", "--host=127.0.0.1", f"--api-key-file={tmp_path}/key"]
    with Daemon(tiny_model, *flags, f"--admin-key-file={tmp_path}/admin", env=env) as daemon:
        assert "RL mode on" in daemon.log


def test_compose_gives_control_to_whoever_has_its_key(tiny_model, tmp_path):
    """The daemon listens as in the image, with `tmp_path` for the container's root."""
    (secret,) = COMPOSE["secrets"]
    assert "ADMIN_KEY_FILE" in COMPOSE_FILE["secrets"][secret]["file"]
    (tmp_path / "run/secrets").mkdir(parents=True)
    (tmp_path / "run/secrets" / secret).write_text("admin")
    files = {k: f"{tmp_path}{v}" for k, v in COMPOSE_ENV.items() if k.endswith("_FILE")}
    with (
        Daemon(tiny_model, "--load-format=dummy", env=COMPOSE_ENV | files) as daemon,
        requests.Session() as session,
    ):
        session.trust_env = False
        url = f"http://127.0.0.1:{daemon.http_address.rpartition(':')[2]}/pause"
        assert session.post(url).status_code == 401
        assert session.post(url, headers={"Authorization": "Bearer admin"}).status_code == 200


def test_the_ports_are_those_that_the_image_listens_on():
    grpc, http = IMAGE_ENV["LOCKSTEP_PORT"], IMAGE_ENV["LOCKSTEP_HTTP_PORT"]
    assert f"EXPOSE {grpc} {http}\n" in RUNTIME_STAGE
    assert [port.rpartition(":")[2] for port in COMPOSE["ports"]] == [grpc, http]
    ports = {"grpc": int(grpc), "http": int(http)}
    assert {port["name"]: port["containerPort"] for port in CONTAINER["ports"]} == ports
    # Nothing maps the ports of a headless service.
    assert {port["targetPort"]: port["port"] for port in SERVICE["spec"]["ports"]} == ports


def test_the_grace_periods_outlast_a_drain():
    def stopping_seconds(env):
        return int(env["LOCKSTEP_DRAIN_SECONDS"]) + CLOSING_SECONDS

    assert int(COMPOSE["stop_grace_period"].removesuffix("s")) > stopping_seconds(COMPOSE_ENV)
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert POD["terminationGracePeriodSeconds"] > pause + stopping_seconds(POD_ENV)


def health_check(daemon):
    env = {"LOCKSTEP_HOST": "0.0.0.0", "LOCKSTEP_HTTP_PORT": daemon.http_address.rpartition(":")[2]}
    done = subprocess.run(
        [DEPLOY / "healthcheck.sh"], capture_output=True, text=True, env=os.environ | env
    )
    return done.returncode, done.stdout.strip()


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_a_draining_daemon_is_alive_but_neither_ready_nor_healthy(tls, tiny_model, tmp_path):
    (tmp_path / "key").write_text("key")
    flags = ["--load-format=dummy", f"--api-key-file={tmp_path}/key", "--drain-seconds=30"]
    ca_file = tmp_path / "ca.pem" if tls else None
    if tls:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(ca_file)
        pem = tmp_path / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        flags += [f"--tls-cert-file={pem}", f"--tls-key-file={pem}"]

    with Daemon(tiny_model, *flags, "--max-num-seqs=1", ca_file=ca_file, key="key") as daemon:

        def probes():
            kinds = ["startupProbe", "readinessProbe", "livenessProbe"]
            return [daemon.get(CONTAINER[kind]["httpGet"]["path"])[0] for kind in kinds]

        assert probes() == [200, 200, 200]
        assert health_check(daemon) == (0, "SERVING")

        sampling = {"n": 1024, "max_tokens": 500, "ignore_eos": True}
        stream = daemon.start("GenerateStream", prompt_token_ids=[1], sampling=sampling)
        next(stream)
        daemon.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "draining" in daemon.log)
        assert probes() == [503, 503, 200]
        assert health_check(daemon) == (1, "NOT_SERVING: draining")
        stream.cancel()
        daemon.process.wait(60)
    assert health_check(daemon)[0] == 1


@pytest.mark.parametrize(
    ("validator", "name"),
    [
        (["check_jsonschema", "--builtin-schema=vendor.compose-spec"], "compose.yaml"),
        (["kubernetes_validate", "--strict"], "kubernetes.yaml"),
        (["kubernetes_validate", "--strict"], "kubernetes-two-hosts.yaml"),
    ],
    ids=["compose", "kubernetes", "two hosts"],
)
def test_the_file_fits_its_published_schema(validator, name, tmp_path):
    def validate(path):
        command = [sys.executable, "-m", *validator, path]
        return subprocess.run(command, capture_output=True, text=True)

    verdict = validate(DEPLOY / name)
    assert verdict.returncode == 0, verdict.stdout + verdict.stderr
    # A validator that finds no schema can pass anything.
    (tmp_path / name).write_text((DEPLOY / name).read_text().replace("resources:", "resource:"))
    assert validate(tmp_path / name).returncode != 0
