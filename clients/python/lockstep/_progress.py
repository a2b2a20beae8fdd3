"""The progress bar of a batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm


@contextlib.contextmanager
def progress(prompts: int, use_tqdm: bool | None) -> Iterator[Callable[[Any], None]]:
    """Gives a function to call with each prompt's Generation, or with its GenerateResponse.

    With None, the bar shows only on a terminal, and only while the batch runs.
    """
    disable = None if use_tqdm is None else not use_tqdm
    generated = 0
    with tqdm(
        total=prompts, desc="Processed prompts", disable=disable, leave=bool(use_tqdm)
    ) as bar:

        def finished(reply: Any) -> None:
            nonlocal generated
            generated += sum(len(sample.token_ids) for sample in reply.completions)
            if seconds := bar.format_dict["elapsed"]:
                bar.set_postfix_str(f"{generated / seconds:.1f} output tokens/s", refresh=False)
            bar.update()

        yield finished
