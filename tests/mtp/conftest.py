import functools

import pytest


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    """Gives a family's folder with an MTP head, written once. Tests must not change it."""
    from tests.e2e import checkpoints  # These import torch, which takes seconds.
    from tests.mtp import heads

    @functools.cache
    def folder(family, cuda_sizes=False, favour=False):
        sizes = checkpoints.cuda_sizes(family) if cuda_sizes else {}
        return heads.write(tmp_path_factory.mktemp(family), family, favour, **sizes)

    return folder
