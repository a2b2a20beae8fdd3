"""Sums that torch would make with floating-point atomics on a GPU, in a fixed order instead."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

_lock = threading.Lock()


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Turns torch's deterministic algorithms on, for as long as it takes to queue one op.

    These ops have no argument for it, and the switch is the whole process's. autograd has a thread
    for each GPU, so without the lock one could restore the setting that another has just made.
    """
    with _lock:
        before = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error")  # With "warn", flash attention only warns.
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(before)


def add_rows(sums: Tensor, indices: Tensor, rows: Tensor) -> None:
    """sums[indices[i]] += rows[i], where an index may repeat."""
    if sums.is_cuda:
        with deterministic():  # It sorts the indices. So would index_add_, after copying the rows.
            sums.index_put_((indices,), rows, accumulate=True)
    else:
        sums.index_add_(0, indices, rows)
