"""Several clients steer one daemon at random, over both protocols, and every label must be true.

The seed fixes each client's choices. How their calls interleave is up to the machine.
"""

import collections
import contextlib
import dataclasses
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lockstep
from tests.e2e.checkpoints import bits, edit_tensors
from tests.http_api.wire import PROMPT, SGLANG, WAYS, Server, essence, request_for, strict_json
from tests.python.updates import ManualUpdate, tensors_of

STEPS = "iteration_tokens_total_count"
# What a call may meet because of another client. Anything else fails the test.
CONFLICTS = (
    "partly updated",
    "is not open",
    "is open",
    "the update stays open",
    "cannot finish",
    "Resume came before",
    "asleep until",
    "not whole",
    "aborted the request",
    "the request was aborted",
)
# The run goes on until it has seen each of these so many times.
ENOUGH = {
    "sample over two sets of weights": 15,
    "abort with tokens": 10,
    "prompt score": 15,
    "score": 10,
    "transaction": 10,
    "failed transaction": 3,
    "torn update": 3,
    "relabel": 5,
    "sleep": 5,
    "pause in the mode wait": 5,
    "conflict": 10,
} | {
    f"{surface}, stream={stream}": 5 for surface, stream in [*WAYS, ("gRPC", True), ("gRPC", False)]
}


class Conflict(Exception):
    pass


@dataclasses.dataclass
class Sample:
    prompt: list[int]
    seed: int
    tokens: list[int]
    logprobs: list[int]
    spans: list[tuple[int, str, str]]  # first token, version, hash


class Run:
    """Each method that takes `dice` is one turn of one kind of client."""

    def __init__(self, server, folders):
        self.server, self.folders = server, folders  # by hash
        self.tensors = {name: tensors_of(folder) for name, folder in folders.items()}
        self.client = lockstep.Client(server.address, timeout=600)
        self.samples, self.scores = [], []
        self.versions = {}  # the hash that each name was given for
        self.seen = collections.Counter()
        self._lock = threading.Lock()
        self._serial = itertools.count()

    def note(self, event):
        with self._lock:
            self.seen[event] += 1

    def post(self, path, body=None):
        reply = self.server.send("POST", path, json=body)
        if reply.status_code == 200 and not (body or {}).get("stream"):
            return [strict_json(reply.content)]
        if reply.status_code == 200:
            events = [strict_json(each[6:]) for each in reply.content.split(b"\n\n")[:-2]]
            assert "error" not in events[-1], events[-1]
            return events
        assert reply.status_code in (400, 409, 503), reply.text
        raise Conflict(reply.text)

    @contextlib.contextmanager
    def allowing_conflicts(self):
        try:
            yield
        except (Conflict, lockstep.LockstepError) as error:
            if not any(each in str(error) for each in CONFLICTS):
                raise
            self.note("conflict")

    def generate(self, dice):
        prompt = PROMPT[: dice.randint(2, len(PROMPT))]
        sampling = {"seed": dice.getrandbits(60), "max_tokens": dice.randint(1, 200)}
        surface, stream = dice.choice([*WAYS, ("gRPC", True), ("gRPC", False)])
        generate = self._over_grpc if surface == "gRPC" else self._over_http
        scored = not stream and dice.random() < 0.7
        tokens, logprobs, spans, reason = generate(surface, stream, prompt, scored, sampling)
        assert reason == ("length" if len(tokens) == sampling["max_tokens"] else "abort")
        self.samples.append(Sample(prompt, sampling["seed"], tokens, logprobs, spans))
        self.note(f"{surface}, stream={stream}")
        if len({weights for *_, weights in spans}) > 1:
            self.note("sample over two sets of weights")
        if reason == "abort" and tokens:
            self.note("abort with tokens")

    def _over_grpc(self, _, stream, prompt, scored, sampling):
        fields = {"prompt_token_ids": prompt, "sampling": sampling | {"ignore_eos": True}}
        fields |= {"prompt_logprobs": 0} if scored else {}
        call = self.client._start("Inference.Generate" + "Stream" * stream, fields)
        with lockstep._errors.translated_errors():
            replies = list(call) if stream else [call.result()]
        deltas = [delta for reply in replies for delta in reply.completions]
        tokens = [token for delta in deltas for token in delta.token_ids]
        spans = [
            (span.first_token, span.weight_version, span.weight_hash)
            for delta in deltas
            for span in delta.weight_versions
        ]
        if scored and tokens:
            score = replies[0].prompt_logprobs
            assert (score.weight_version, score.weight_hash) == spans[0][1:]
            self._keep_score("prompt score", prompt, score.logprobs, *spans[0][1:])
        logprobs = bits([each for delta in deltas for each in delta.logprobs])
        return tokens, logprobs, spans, deltas[-1].finish_reason

    def _over_http(self, surface, stream, prompt, scored, sampling):
        scored &= surface == SGLANG
        body = request_for(surface, stream, prompt, ignore_eos=True, **sampling)
        events = self.post(surface, body | ({"logprob_start_len": 0} if scored else {}))
        tokens, logprobs, reason = essence(surface, events)
        last = events[-1]["meta_info"] if surface == SGLANG else events[-1]["choices"][0]
        spans = [(each["start"], each["version"], each["hash"]) for each in last["weight_versions"]]
        if scored and tokens:
            assert tuple(last["prompt_logprobs_weights"].values()) == spans[0][1:]
            given = [entry[0] for entry in last["input_token_logprobs"][1:]]
            self._keep_score("prompt score", prompt, given, *spans[0][1:])
        return tokens, logprobs, spans, reason

    def score(self, dice):
        tokens = [dice.randrange(300) for _ in range(dice.randint(2, 100))]
        score = self.client.score(tokens)
        self._keep_score("score", tokens, score.logprobs, score.weight_version, score.weight_hash)

    def _keep_score(self, kind, tokens, logprobs, version, weights):
        self.scores.append((tokens, bits(logprobs), version, weights))
        self.note(kind)

    def pause(self, dice):
        holder = dice.choice(["", f"client {next(self._serial)}"])
        mode = dice.choice(["wait", "keep", "keep", "abort"])
        try:
            if dice.random() < 0.5:
                self.client.pause(mode, holder=holder)
            else:
                self.post(f"/pause?mode={mode}", {"holder": holder})
            if holder:  # Any client may end the unnamed pause, and none this one.
                steps = self.server.metric(STEPS)
                assert mode == "keep" or self.server.metric("num_requests_running") == 0
                self.note(f"pause in the mode {mode}")
                assert self.server.metric(STEPS) == steps
        finally:
            # Only the unnamed holder may be refused, while the weights are partly updated.
            while holder in self.client.info().pause_holders:
                with contextlib.nullcontext() if holder else self.allowing_conflicts():
                    if dice.random() < 0.5:
                        self.client.resume(holder=holder)
                    else:
                        self.post("/continue_generation", {"holder": holder})

    def disturb(self, dice):
        choice = dice.randrange(7)
        if choice == 0:
            self.post("/abort_request", {"abort_all": True})
        elif choice == 1:
            self.post("/flush_cache")
        elif choice == 2:
            self.client.sleep(dice.choice([1, 2]))
            self.post("/wake_up")
            self.note("sleep")
        elif choice == 3:
            self.post("/release_memory_occupation")
            self.client.wake()
        elif choice == 4:
            self.post("/start_weight_update", {})
            self.post("/finish_weight_update", {})
        else:
            self.post("/update_weight_version", {"new_version": f"alias {next(self._serial)}"})
            self.note("relabel")

    def update(self, dice):
        """Only whole sets of weights are ever committed, and every turn tries to end with one."""
        target = dice.choice(sorted(self.folders))
        tensors, version = self.tensors[target], f"step {next(self._serial)}"
        self.versions[version] = target
        choice = dice.randrange(8)
        if choice < 3:
            return self._update_in_parts(dice, tensors, version, parts=3)
        with self.allowing_conflicts():
            if choice == 3:
                self._update_in_parts(dice, self.tensors[dice.choice(sorted(self.folders))], "", 1)
            elif choice == 4:
                self._tear(self.tensors[dice.choice(sorted(self.folders))])
        if dice.random() < 0.5:
            self.client.update_weights(tensors, version)
        else:
            body = {"model_path": str(self.folders[target]), "weight_version": version}
            self.post("/update_weights_from_disk", body)

    def _update_in_parts(self, dice, tensors, version, parts):
        """Gives up unless it sends all three parts."""
        update_id, pairs = self.client.begin_update(), list(tensors.items())
        for part in range(parts):
            transport = dice.choice(["stream", "shared_memory"])
            self.client.update_weights(pairs[part::3], update_id=update_id, transport=transport)
        if parts == 3:
            self.client.commit_update(update_id, version)
        else:
            self.client.abort_update(update_id)
        self.note("transaction" if parts == 3 else "failed transaction")

    def _tear(self, tensors):
        update = ManualUpdate(self.client, tensors)
        update.send_bytes(len(update.data) // 2)
        with pytest.raises(lockstep.LockstepError, match="the stream ended"):
            update.finish()
        self.note("torn update")


def steer(run, seed):
    """Runs the clients until enough has happened, or until one of them fails."""
    enough, over = threading.Event(), threading.Event()

    def act(turn, index, rest, until):
        dice = random.Random(f"{seed} {index}")
        try:
            while not until.is_set():
                with run.allowing_conflicts():
                    turn(dice)
                time.sleep(dice.uniform(0, rest))
                if all(run.seen[event] >= count for event, count in ENOUGH.items()):
                    enough.set()
        finally:
            enough.set()

    # Each with its longest rest between turns, in seconds.
    roles = [(run.generate, 0.02)] * 4 + [(run.score, 0.2), (run.disturb, 0.3)]
    roles += [(run.pause, 0.5)] * 2
    with ThreadPoolExecutor(len(roles) + 2) as pool:
        # The others may be waiting for whole weights, so the trainers are the last to stop.
        trainers = [pool.submit(act, run.update, -i, 0.3, over) for i in (1, 2)]
        others = [pool.submit(act, turn, i, rest, enough) for i, (turn, rest) in enumerate(roles)]
        try:
            enough.wait(600)
            enough.set()
            for client in others:
                client.result()
        finally:
            over.set()
        for trainer in trainers:
            trainer.result()


def scaled(source, target, seed):
    def edit(tensors):
        generator = torch.Generator().manual_seed(seed)
        for tensor in tensors.values():
            tensor *= 1 + 0.3 * torch.randn(tensor.shape, generator=generator)

    return edit_tensors(source, target, edit)


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_result_is_what_the_weights_on_its_label_give(folder, tmp_path, ranks):
    folders = [folder, *(scaled(folder, tmp_path / str(seed), seed) for seed in (1, 2))]
    flags = ["--enable-rl", "--max-model-len=256"]
    crowded = ["--num-kv-blocks=24", "--max-num-batched-tokens=8"]
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Server(each, *flags)) for each in folders]
        cold = {daemon.call("GetServerInfo").weight_hash: daemon for daemon in started}
        with Server(folder, *flags, *crowded, f"--expert-parallel-size={ranks}") as server:
            run = Run(server, dict(zip(cold, folders, strict=True)))
            run.versions |= {"initial": next(iter(cold))} | {name: name for name in cold}
            steer(run, seed=ranks)
        assert not collections.Counter(ENOUGH) - run.seen

        for tokens, logprobs, version, weights in run.scores:
            assert run.versions.setdefault(version, weights) == weights
            assert bits(cold[weights].score(tokens).logprobs) == logprobs
        for sample in run.samples:
            starts = [first for first, *_ in sample.spans] + [len(sample.tokens)]
            assert starts[0] == 0
            for (first, version, weights), end in zip(sample.spans, starts[1:], strict=True):
                assert run.versions.setdefault(version, weights) == weights
                so_far, daemon = sample.prompt + sample.tokens[:first], cold[weights]
                score = daemon.score(so_far + sample.tokens[first:end])
                assert bits(score.logprobs[len(so_far) - 1 :]) == sample.logprobs[first:end]
                again = daemon.sample(
                    so_far, seed=sample.seed, max_tokens=end - first, ignore_eos=True
                )
                assert again.token_ids == sample.tokens[first:end]
