"""The bundle for GPU machines, moved elsewhere and rehearsed on the emulator."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.gpu.steps import STEPS
from tests.harness.daemon import BUILD, ROOT, TIMEOUT, clean_environment, wait_until

NEED_A_GPU = {
    "emulator",
    "exactness-price",
    "training-speed",
    "update-speed",
    "other-families",
    "memcheck",
    "racecheck",
}
# It never serves, and its child leaves its process group. Both ignore SIGTERM.
HUNG_DAEMON = """#!/bin/sh
trap '' TERM
$LEAVE sleep 1000 &
echo "hung in a kernel" >&2
echo $$ $! >"$PIDS.new" && mv "$PIDS.new" "$PIDS"
sleep 1000
"""
# Two GPUs, with an H100's memory.
DRIVER = r"""
#include <string.h>
int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int* version) { *version = 12090; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int n, int device) { strcpy(name, device ? "B" : "A"); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = 24000000000 + device; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  static const int values[] = {[16] = 132, [36] = 2619000, [37] = 5120, [75] = 8, [76] = 6};
  *value = values[attribute];
  return 0;
}
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    subprocess.run([ROOT / "tests/bundle.sh", folder / "made"], check=True)
    return (folder / "made").rename(folder / "moved away")


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


def start(script, folder, *flags, **env):
    """In `folder`, with --out there too unless a flag replaces it."""
    (folder / "tmp").mkdir(exist_ok=True)
    env = clean_environment(
        {"PYTHON": sys.executable, "PYTHONPATH": "", "TMPDIR": str(folder / "tmp")} | env
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([script, *flags], cwd=folder, env=env, **pipes)


class Outcome:
    def __init__(self, process, out):
        self.output = process.communicate(timeout=TIMEOUT)[0]
        self.status, self.out = process.returncode, out
        assert (out / "report.json").exists(), self.output
        self.report = json.loads((out / "report.json").read_text())
        self.steps = {step["name"]: step for step in self.report["steps"]}
        self.verdicts = {name: step["verdict"] for name, step in self.steps.items()}

    def assert_logs_are_kept(self):
        logs = {step["log"] for step in self.steps.values() if "log" in step}
        assert logs
        with tarfile.open(self.out / "logs.tar.gz") as archive:
            for log in logs:
                assert archive.extractfile(log).read() == (self.out / log).read_bytes()


def run(bundle, folder, *flags, **env):
    return Outcome(start(bundle / "gpu.sh", folder, "--out=out", *flags, **env), folder / "out")


def replace_program(bundle, name, text):
    """In the emulator's archive, whose own program becomes NAME.real."""
    folder = bundle.parent / "unpacked"
    folder.mkdir()
    subprocess.run(["tar", "-xf", bundle / "emulator.tar.gz", "-C", folder], check=True)
    program = folder / "bin" / name
    program.rename(program.with_suffix(".real"))
    program.write_text(text)
    program.chmod(0o755)
    with tarfile.open(bundle / "emulator.tar.gz", "w:gz", compresslevel=0) as archive:
        archive.add(folder, ".")


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_the_bundle_is_small_and_carries_its_libraries(bundle, tmp_path):
    assert sum(file.stat().st_size for file in bundle.rglob("*")) < 40e6
    subprocess.run(["tar", "-xf", bundle / "programs.tar.gz", "-C", tmp_path], check=True)
    programs = [*(tmp_path / "bin").iterdir(), tmp_path / "python/lockstep/lib/liblockstep.so"]
    libraries = subprocess.check_output(["ldd", *programs], text=True).splitlines()
    for name in "libgrpc", "libabsl", "libhwy":
        lines = [line for line in libraries if name in line]
        assert lines
        assert all(str(tmp_path) in line for line in lines)
    assert str(BUILD) not in subprocess.check_output(["readelf", "-d", *programs], text=True)


def test_bundling_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "tests").mkdir()
    done = subprocess.run([ROOT / "tests/bundle.sh", tmp_path], capture_output=True, text=True)
    assert "is neither empty nor a bundle" in done.stderr
    assert (done.returncode, os.listdir(tmp_path)) == (2, ["tests"])


def test_a_rehearsal_passes_says_what_it_skipped_and_gives_no_time(copy, tmp_path):
    # Every daemon must get the toolkit's libraries, the trainer's too.
    (tmp_path / "toolkit/lib64").mkdir(parents=True)
    script = '#!/bin/sh\ncase $LD_LIBRARY_PATH in *toolkit/lib64*) exec "$0.real" "$@" ;; esac\n'
    replace_program(copy, "lockstepd-emulated", script)
    # Neither a package named `tests` nor the daemon's variables get in the way.
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/__init__.py").write_text("raise ImportError('another package')")
    env = {"PYTHONPATH": str(tmp_path), "LOCKSTEP_BLOCK_SIZE": "x"}
    done = run(copy, tmp_path, "--emulated", CUDA_HOME=str(tmp_path / "toolkit"), **env)
    assert done.verdicts == {
        step.name: "skipped" if step.name in NEED_A_GPU else "passed" for step in STEPS
    }, done.output
    assert (done.status, done.report["verdict"]) == (0, "passed")
    assert list(done.steps)[:5] == [
        "self-check",
        "generate-score",
        "speed",
        "conformance",
        "trainer",
    ]
    assert all(done.steps[name]["reason"] in done.output for name in NEED_A_GPU)
    assert done.report["found"]["arithmetic"] == "hopper"
    assert done.steps["tuning"]["autotune"]
    assert (done.out / "records.txt").stat().st_size > 0
    done.assert_logs_are_kept()
    assert not os.listdir(tmp_path / "tmp")

    assert "figures" not in done.steps["speed"]
    assert "tokens/s" not in done.output
    profiles = done.steps["kernel-times"]["figures"]
    assert list(profiles) == ["1 stream", "prefill", "3 streams"]
    for kernels in profiles.values():
        assert any("Attention" in name for name in kernels)
        assert all(row.keys() == {"launches"} for row in kernels.values())
    hybrids = done.steps["hybrid-times"]["figures"]
    assert "DeltaRule/prefill/128" in hybrids["Qwen3.5-35B-A3B, prefill"]
    assert "DeltaRule/decode/128" in hybrids["Qwen3.5-35B-A3B, 3 streams"]
    assert "WindowAttention/64" in hybrids["gpt-oss-20b, 1 stream"]


def test_a_planted_fault_is_named_and_the_other_steps_still_run(bundle, tmp_path):
    done = run(bundle, tmp_path, "--emulated", CUDA_EMULATOR_FAULT="LayerNorm")
    assert (done.status, done.report["verdict"]) == (1, "failed")
    assert "LayerNorm" in done.output.partition("== Summary")[2]
    assert done.verdicts["real-sizes"] == done.verdicts["subnormals"] == "passed"
    for name in done.steps.keys() - NEED_A_GPU - {"real-sizes", "subnormals"}:
        assert done.verdicts[name] == "failed"
        assert "LayerNorm" in "\n".join(done.steps[name]["failures"]), name
        assert "LayerNorm" in (done.out / done.steps[name]["log"]).read_text()
    # The suite does without the self-check, and so clears the other ops.
    tests = done.steps["conformance"]["figures"]["tests"]
    assert (tests["failed"], tests["unfinished"]) == (2, [])
    assert tests["passed"] > 2
    done.assert_logs_are_kept()


def test_later_steps_do_without_a_tuner_that_crashes(copy, tmp_path):
    script = (
        '#!/bin/sh\ncase $* in *--autotune=false*) exec "$0.real" "$@" ;; esac\nkill -SEGV $$\n'
    )
    replace_program(copy, "lockstepd-emulated", script)
    done = run(copy, tmp_path, "--emulated", "--only=float32", "--only=generate-score")
    assert done.verdicts == {"generate-score": "failed", "float32": "passed"}
    assert "signal 11" in done.steps["generate-score"]["failures"][0]
    assert "the tuner is off" in done.steps["float32"]["notes"][0]


def test_a_gpu_with_other_bits_than_the_cpus_fails(copy, tmp_path):
    replace_program(copy, "lockstepd-emulated", '#!/bin/sh\nexec "$0.real" "$@" --dtype=bfloat16\n')
    done = run(copy, tmp_path, "--emulated", "--only=real-layer", "--only=float32")
    assert done.verdicts == {"real-layer": "failed", "float32": "failed"}
    assert all("fields differ" in step["failures"][0] for step in done.steps.values())


def test_a_conformance_test_that_skips_is_a_failure(copy, tmp_path):
    script = '#!/bin/sh\n"$0.real" "$@" | sed "s/  PASSED  /  SKIPPED /"\n'
    replace_program(copy, "emulated_conformance_test", script)
    done = run(copy, tmp_path, "--emulated", "--only=real-sizes")
    assert done.steps["real-sizes"]["failures"][0].endswith(" did not run")
    assert done.status == 1


def test_the_deadline_cuts_a_hung_step_and_skips_the_rest(copy, tmp_path):
    replace_program(copy, "lockstepd-emulated", HUNG_DAEMON)
    pids = tmp_path / "pids"
    done = run(copy, tmp_path, "--emulated", "--deadline=10", PIDS=str(pids), LEAVE="setsid")
    assert (done.status, done.report["verdict"]) == (0, "incomplete")
    assert done.verdicts == {step.name: "skipped" for step in STEPS}
    assert all("the deadline" in step["reason"] for step in done.steps.values())
    assert done.steps["self-check"]["log_tail"][-1] == "hung in a kernel"
    assert 10 <= done.report["seconds"] < 100  # The step's own limit is 200.
    assert not any(map(alive, pids.read_text().split()))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_signal_leaves_a_report_and_no_process(number, copy, tmp_path):
    replace_program(copy, "emulated_conformance_test", HUNG_DAEMON)
    pids = tmp_path / "pids"
    only = "--only=self-check", "--only=conformance", "--only=nccl"
    process = start(copy / "gpu.sh", tmp_path, "--emulated", "--out=out", *only, PIDS=str(pids))
    wait_until(lambda: pids.exists() or process.poll() is not None)
    process.send_signal(number)
    done = Outcome(process, tmp_path / "out")
    assert done.verdicts == {"self-check": "passed", "conformance": "skipped", "nccl": "skipped"}
    assert done.report["verdict"] == "incomplete"
    if number == signal.SIGTERM:
        assert (done.status, done.report["interrupted_by"]) == (128 + number, "SIGTERM")
        assert "SIGTERM cut it short" in done.output.partition("== Summary")[2]
    wait_until(lambda: not any(map(alive, pids.read_text().split())))
    done.assert_logs_are_kept()


def test_the_checkouts_script_runs_the_builds_bundle_and_keeps_its_report_there(copy, tmp_path):
    copy.rename(tmp_path / "gpu-bundle")
    flags = "--emulated", "--only", "self-check"
    process = start(ROOT / "tests/gpu.sh", tmp_path / "gpu-bundle", *flags, LOCKSTEP_BUILD_DIR="..")
    process.wait(TIMEOUT)
    (out,) = tmp_path.glob("gpu-report-*")
    assert Outcome(process, out).verdicts == {"self-check": "passed"}


def test_an_unknown_step_is_an_error_that_lists_the_steps(bundle, tmp_path):
    process = start(bundle / "gpu.sh", tmp_path, "--only=speed", "--only=sped")
    output = process.communicate()[0]
    assert process.returncode == 2
    assert "--only sped: " in output
    assert all(f"  {step.name} " in output for step in STEPS)


def test_without_the_emulator_a_rehearsal_is_refused(copy, tmp_path):
    (copy / "emulator.tar.gz").unlink()
    process = start(copy / "gpu.sh", tmp_path, "--emulated")
    assert "emulator.tar.gz, which tests/bundle.sh makes" in process.communicate()[0]
    assert process.returncode == 2


def test_without_a_gpu_nothing_passes(copy, tmp_path):
    (copy / "emulator.tar.gz").unlink()
    done = run(copy, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.status == 1
    assert "passed" not in done.verdicts.values()
    _, cause = done.steps["self-check"]["failures"][0].split("--device cuda: ")
    assert cause in done.steps["conformance"]["failures"]
    assert done.report["failures"][0].startswith("asking CUDA for its GPUs: ")


def test_the_drivers_answers_are_reported_and_decide_what_runs(bundle, tmp_path):
    library = tmp_path / "libcuda.so.575.57.08"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    (tmp_path / "libcuda.so.1").symlink_to(library)
    done = run(bundle, tmp_path, "--only=speed", "--only=subnormals", LD_LIBRARY_PATH=str(tmp_path))
    found = done.report["found"]
    assert found["driver"] == {"release": "575.57.08", "cuda": "12.9"}
    assert [gpu["name"] for gpu in found["gpus"]] == ["A", "B"]
    assert found["gpus"][1]["memory_bytes"] == 24_000_000_001
    assert found["gpus"][0]["peak_bytes_per_second"] == pytest.approx(3.35e12, rel=1e-3)
    assert done.steps["speed"]["reason"].endswith("this one has 24")
    assert "the ampere arithmetic is assumed" in done.steps["subnormals"]["notes"]
