from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e import checkpoints
from tests.http_api.emulated import two_versions
from tests.http_api.wire import CONTEXT, Server
from tests.python.updates import retrained


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    """Outside clients obey the environment's proxy, even for loopback."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")


@pytest.fixture(scope="session")
def tokenizer():
    made = checkpoints.byte_tokenizer()
    made.add_special_tokens(["<|mark|>"])
    return made


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tokenizer):
    """The second of its three layers is dense."""
    path = tmp_path_factory.mktemp("http")
    checkpoints.write(path, "qwen3_moe", max_position_embeddings=CONTEXT)
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    return path


@pytest.fixture(scope="session")
def trained(folder, tmp_path_factory):
    return retrained(folder, tmp_path_factory.mktemp("http") / "trained")


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--enable-rl") as running:
        yield running


@pytest.fixture(scope="session")
def trained_server(trained):
    """A cold start from the weights that the tests of updates send."""
    with Server(trained, "--enable-rl") as running:
        yield running


@pytest.fixture(scope="session")
def versions(tmp_path_factory):
    return two_versions(tmp_path_factory.mktemp("versions"))


@pytest.fixture
def background():
    """Runs a call in a thread. A test that fails does not wait for it."""
    pool = ThreadPoolExecutor(16)
    yield pool.submit
    pool.shutdown(wait=False)
