import contextlib

import pytest

from tests.e2e import checkpoints
from tests.python.updates import retrained
from tests.replicas.fleet import Fleet


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """A tiny MoE whose tokens are bytes, so that most of its characters take several."""
    folder = checkpoints.write(tmp_path_factory.mktemp("replicas"), "qwen3_moe")
    checkpoints.byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def new(old, tmp_path_factory):
    return retrained(old, tmp_path_factory.mktemp("replicas") / "new")


@pytest.fixture
def fleet(old):
    """Starts replicas for this test."""
    with contextlib.ExitStack() as stack:
        yield lambda count=2, *flags, folder=old, **options: stack.enter_context(
            Fleet(folder, count, "--enable-rl", *flags, **options)
        )
