"""Asking a daemon for drafts, and counting them."""

import json

from tests.e2e.checkpoints import random_tokens

PROMPTS = [random_tokens(12 + seed, seed) for seed in range(4)]


def mtp_flag(drafts):
    config = {"method": "mtp", "num_speculative_tokens": drafts, "adaptive": False}
    return f"--speculative-config={json.dumps(config)}"


def counts(daemon):
    """The drafts that it has verified, and those of them that it accepted."""
    return tuple(
        int(daemon.metric(f"spec_decode_num_{kind}_tokens_total")) for kind in ("draft", "accepted")
    )


def counted(daemon, prompt, **sampling):
    """A sample that is run alone, and its own two counts."""
    before = counts(daemon)
    sample = daemon.sample(prompt, ignore_eos=True, **sampling)
    daemon.wait_until_idle()
    return sample, tuple(now - then for now, then in zip(counts(daemon), before, strict=True))
