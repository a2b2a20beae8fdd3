import contextlib
import functools
import os
import resource
import sys

import pytest

from tests.harness.daemon import BUILD, ROOT, Daemon

# The package with its built parts, here and in subprocesses.
sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join([str(BUILD / "python"), str(ROOT)])
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports every trainer that is made.

# A login shell's limit, so that a leak of descriptors also shows where the limit is higher.
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

PRETRAINED = "ibm-granite/granite-3.1-1b-a400m-instruct"


def pytest_addoption(parser):
    parser.addoption(
        "--sanitized", action="store_true", help="the daemon is built with ASan or TSan"
    )
    parser.addoption(
        "--every-layout", action="store_true", help="each family takes all layouts of ranks"
    )


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "pretrained" in item.fixturenames:
            item.add_marker(pytest.mark.downloads)


@pytest.fixture(scope="session")
def sanitized(pytestconfig):
    return pytestconfig.getoption("sanitized", default=False)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a family's folder, written once. Tests must not change it."""
    from tests.e2e import checkpoints  # It imports torch, which takes seconds.

    @functools.cache
    def folder(family, cuda_sizes=False):
        sizes = checkpoints.cuda_sizes(family) if cuda_sizes else {}
        return checkpoints.write(tmp_path_factory.mktemp(family), family, **sizes)

    return folder


@pytest.fixture(scope="session")
def pretrained(sanitized):
    """The demo's model: its name, once it is in the Hugging Face cache."""
    from huggingface_hub import snapshot_download

    if sanitized:
        pytest.skip("the pretrained model is too slow under a sanitizer")
    snapshot_download(PRETRAINED, allow_patterns=["*.json", "*.safetensors"])
    return PRETRAINED


@pytest.fixture(scope="session")
def daemon(checkpoint):
    """A tiny MoE model in RL mode, with no tokenizer."""
    with Daemon(checkpoint("qwen3_moe"), "--enable-rl") as running:
        yield running


@pytest.fixture(scope="session")
def text_daemon(pretrained):
    with Daemon(pretrained, "--max-model-len=512", env={"FD_ENABLE_RL": "1"}) as running:
        yield running


@pytest.fixture
def serve():
    """Starts a daemon for this test, and gives its client."""
    import lockstep  # It is on the path only by now.

    with contextlib.ExitStack() as stack:

        def start(folder, *flags, **options):
            daemon = stack.enter_context(Daemon(folder, *flags, **options))
            client = stack.enter_context(lockstep.Client(daemon.address, timeout=600))
            client.daemon = daemon
            return client

        yield start
