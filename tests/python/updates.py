"""What the tests of weight updates share."""

import queue

import torch
import xxhash
from safetensors.torch import load_file

from lockstep import _api, _errors, _tensors
from tests.e2e.checkpoints import bits, edit_tensors, random_tokens
from tests.harness.daemon import wait_until

PROMPT = random_tokens(20)
SAMPLING = {"seed": 1, "ignore_eos": True, "return_routed_experts": True}


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def retrained(source, target, names=None):
    """A copy of the checkpoint with other values in the named tensors, or in all."""

    def edit(tensors):
        torch.manual_seed(1)
        for name in names or tensors:
            old = tensors[name]
            floats = old.is_floating_point()
            tensors[name] = old * (1 + 0.5 * torch.randn_like(old)) if floats else old.roll(1, 0)

    return edit_tensors(source, target, edit)


def fingerprint(client):
    """It leaves the prompt in the prefix cache."""
    [sample] = client.generate(PROMPT, max_tokens=4, **SAMPLING).completions
    [span] = sample.weight_versions
    routes = [] if sample.routed_experts is None else sample.routed_experts.tolist()
    return sample.token_ids, bits(sample.logprobs), routes, span.weight_hash


def in_flight(client, **sampling):
    """A future, on a daemon that is paused in the middle of it. Its first tokens exist."""
    daemon = client.daemon
    sampling = {"seed": 1, "ignore_eos": True} | sampling
    while True:
        tokens = daemon.metric("generation_tokens_total")
        client.pause("keep")
        call = daemon.start("Generate", prompt_token_ids=PROMPT, sampling=sampling)
        wait_until(lambda: daemon.metric("num_requests_waiting"))
        client.resume()
        client.pause("keep")
        while daemon.metric("generation_tokens_total") == tokens:
            client.resume()
            client.pause("keep")
        if daemon.metric("num_requests_running"):
            return call
        client.resume()  # It ended before the pause arrived.


class ManualUpdate:
    """An UpdateWeights call whose messages the test sends one by one."""

    def __init__(self, client, tensors, /, **manifest):
        self._outbox = queue.SimpleQueue()
        self.call = client._start("Control.UpdateWeights", iter(self._outbox.get, None))
        infos = [_tensors.describe(*pair) for pair in tensors.items()]
        self.send(manifest={"tensors": infos} | manifest)
        pieces = (piece for tensor in tensors.values() for piece in _tensors.pieces(tensor))
        self.data = b"".join(pieces)
        self.position = 0

    def send(self, **fields):
        self._outbox.put(_api.message("UpdateWeightsRequest", **fields).SerializeToString())

    def send_bytes(self, count, corrupt=False):
        data = (self.data + bytes(count))[self.position : self.position + count]
        checksum = xxhash.xxh3_64_intdigest(data, self.position)
        self.send(chunk={"data": bytes([data[0] ^ corrupt]) + data[1:], "checksum": checksum})
        self.position += count

    def close(self):
        self._outbox.put(None)

    def finish(self):
        self.close()
        with _errors.translated_errors():
            return self.call.result()
