"""The daemon does not start with less safety, or on another device, than its user meant."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.e2e.checkpoints import edit_config
from tests.e2e.test_startup_errors import failure
from tests.harness.daemon import BIN, Daemon, clean_environment, wait_until

SECRET = "not-for-any-log"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("LOCKSTEP_API_KEY", "set LOCKSTEP_API_KEY_FILE to the path"),
        ("LOCKSTEP_ADMIN_KEY", "set LOCKSTEP_ADMIN_KEY_FILE to the path"),
        ("LOCKSTEP_TLS_CERT", "set LOCKSTEP_TLS_CERT_FILE to the path"),
        ("LOCKSTEP_API_KEYFILE", "rename it to LOCKSTEP_API_KEY_FILE"),
        ("LOCKSTEP_AMDIN_KYE_FILE", "rename it to LOCKSTEP_ADMIN_KEY_FILE"),
        ("LOCKSTEPD_API_KEY_FILE", "rename it to LOCKSTEP_API_KEY_FILE"),
        ("LOKSTEP_TLS_KEY_FILE", "rename it to LOCKSTEP_TLS_KEY_FILE"),
        ("lockstep_api_key_file", "rename it to LOCKSTEP_API_KEY_FILE"),
        ("LOCKSTEP_ROPE_FP23", "rename it to LOCKSTEP_ROPE_FP32"),
        ("FD_ENABLE_R1", "rename it to FD_ENABLE_RL"),
        ("LOCKSTEP_API_TOKEN", "unset it"),
        ("LOCKSTEP_CERTIFICATE", "unset it"),
        ("LOCKSTEP_TLS", "unset it"),
        ("LOCKSTEP_FP32_GATE", "unset it"),
        ("LOCKSTEP_RL_MODE", "unset it"),
    ],
)
def test_a_misspelt_variable_stops_the_daemon(checkpoint, name, advice):
    line = failure(checkpoint("llama"), env={name: SECRET})
    assert f'"{name}"' in line
    assert advice in line
    assert SECRET not in line


def test_the_variables_of_kubernetes_and_of_our_scripts_pass_without_a_word(checkpoint):
    env = {"LOCKSTEP_SERVER": "127.0.0.1:1", "LOCKSTEP_BUILD_DIR": "build", "LOCKSTEP_CUDA": "OFF"}
    env |= {"LOCKSTEP_API_KEY": "", "OPENAI_API_KEY": SECRET, "FD_ENABLE_MAX_PREFILL": "1"}
    for service in ("LOCKSTEP", "LOCKSTEP_HTTP", "LOCKSTEP_TLS", "LOCKSTEP_RL"):
        links = {"SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "1", "SERVICE_PORT_ADMIN": "1"}
        links |= {"PORT": "tcp://127.0.0.1:1", "PORT_1_TCP": "tcp://127.0.0.1:1"}
        links |= {"PORT_1_TCP_PROTO": "tcp", "PORT_1_TCP_PORT": "1", "PORT_1_TCP_ADDR": "127.0.0.1"}
        env |= {f"{service}_{name}": value for name, value in links.items()}
    with Daemon(checkpoint("llama"), env=env) as daemon:
        assert "variable" not in daemon.log


def test_a_misspelt_variable_stops_the_command_but_the_daemons_do_not(daemon):
    def info(**env):
        command = [BIN / "lockstep", "info", "--server", daemon.address]
        return subprocess.run(command, capture_output=True, text=True, env=clean_environment(env))

    for name in ("LOCKSTEP_API_KEY", "LOCKSTEP_TLS_CA", "LOCKSTEP_TLS", "LOCKSTEP_SEVRER"):
        run = info(**{name: SECRET})
        assert (run.returncode, name in run.stderr, SECRET in run.stderr) == (1, True, False)

    usage = subprocess.run([BIN / "lockstepd", "--help"], capture_output=True, text=True).stdout
    flags = set(re.findall(r"--([a-z][a-z0-9-]*)", usage)) - {"api-key-file"}
    run = info(**{"LOCKSTEP_" + flag.upper().replace("-", "_"): "1" for flag in flags})
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_auto_does_not_pass_over_a_gpu_that_cannot_serve_the_model(checkpoint, flags):
    line = failure(checkpoint("llama"), *flags, program="lockstepd-emulated")
    assert "hidden_size is 78" in line
    assert "--device cpu" in line


def test_auto_does_not_pass_over_a_gpu_that_cannot_be_opened(checkpoint):
    folder, env = checkpoint("llama", cuda_sizes=True), {"CUDA_EMULATOR_MEMORY_MB": "0"}
    assert "--device cpu" in failure(folder, env=env, program="lockstepd-emulated")


def test_the_defaults_follow_a_containers_limits(checkpoint, tmp_path):
    """In a mount namespace of its own, the daemon finds our files where its cgroups were."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    points = [fields[4] for fields in mounts if fields[-3].startswith("cgroup")]
    limits = tmp_path / "cgroup"
    limits.mkdir()
    (limits / "cpu.max").write_text("150000 100000\n")
    (limits / "memory.max").write_text(f"{512 << 20}\n")
    folder = edit_config(checkpoint("llama"), tmp_path / "long", max_position_embeddings=1 << 16)

    script = "".join(f"mount --bind {limits} {point} && " for point in points) + 'exec "$@"'
    command = [BIN / "lockstepd", "--model", folder, "--port=0", "--device=cpu"]
    log = tmp_path / "log"
    with log.open("w") as out:
        process = subprocess.Popen(
            ["unshare", "-rm", "sh", "-c", script, "sh", *command],
            stderr=out,
            env=clean_environment(),
        )
    wait_until(lambda: "serving on" in log.read_text() or process.poll() is not None)
    process.terminate()
    process.wait()
    text = log.read_text()
    assert re.search(r", 1 thread\b", text), text
    assert "32 MiB of each call, and 128 MiB in all" in text
    assert re.search(r"tokens \(0.07 GB\)", text), text
