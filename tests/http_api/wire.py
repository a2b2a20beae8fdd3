"""A daemon's HTTP side, and how each surface spells one request and its reply."""

import base64
import json
import socket

import numpy as np
import requests

from tests.e2e.checkpoints import bits, random_tokens
from tests.harness.daemon import TIMEOUT, Daemon, wait_until

MODEL = "tiny"
PROMPT = random_tokens(20)
CONTEXT = 1 << 17
# One sample this long is more work than any test waits for.
ENDLESS = {"max_tokens": CONTEXT - 100, "ignore_eos": True, "seed": 1}
SHORT = {"max_tokens": 12, "ignore_eos": True, "seed": 1}
SGLANG, COMPLETIONS, TOKENS = SURFACES = "/generate", "/v1/completions", "/inference/v1/generate"
# Each surface, and whether it streams.
WAYS = [(surface, stream) for surface in SURFACES for stream in (False, True)]


class Endpoint:
    def __init__(self, url, ca_file=None):
        self.url = url
        self._verify = str(ca_file) if ca_file else True

    def send(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method, self.url + path, timeout=TIMEOUT, verify=self._verify, **options
            )

    def ok(self, method, path, **options):
        reply = self.send(method, path, **options)
        assert reply.status_code == 200, (path, reply.text)
        return reply

    def read(self, path):
        return strict_json(self.ok("GET", path).content)

    def post(self, path, body=None):
        """The reply, or the list of its events."""
        reply = self.ok("POST", path, json=body)
        if not (body or {}).get("stream"):
            return strict_json(reply.content) if reply.content else None
        assert reply.headers["Content-Type"].startswith("text/event-stream")
        *events, last, rest = reply.content.split(b"\n\n")
        assert (last, rest) == (b"data: [DONE]", b"")
        return [strict_json(event.removeprefix(b"data: ")) for event in events]

    def refusal(self, path, body=None):
        reply = self.send("POST", path, json=body)
        assert reply.status_code >= 400, (path, body, reply.text)
        return reply.status_code, reply.text

    def sampled(self, surface, stream=False, **sampling):
        """The tokens and the bits of their log-probs."""
        reply = self.post(surface, request_for(surface, stream, **sampling))
        return essence(surface, reply if stream else [reply])[:2]


class Server(Daemon, Endpoint):
    def __init__(self, folder, *flags, name=MODEL, **options):
        naming = [f"--served-model-name={name}"] if name else []
        Daemon.__init__(
            self, folder, "--threads=1", "--drain-seconds=0", *naming, *flags, **options
        )
        scheme = "https" if self.ca_file else "http"
        Endpoint.__init__(self, f"{scheme}://{self.http_address}", self.ca_file)

    def completions(self, mode="PROCESSED", prompt=PROMPT, top=0, **sampling):
        """Over gRPC."""
        return self.call(
            "Generate",
            prompt_token_ids=prompt,
            sampling=sampling,
            logprobs_mode=f"LOGPROBS_MODE_{mode}",
            top_logprobs=top,
            return_routed_experts=True,
        ).completions

    def expected(self, mode="PROCESSED", **sampling):
        return tokens_and_bits(self.completions(mode, **sampling)[0])

    def under_way(self, start):
        """Calls `start`, and returns its result once the idle daemon has made a few tokens."""
        before = self.metric("generation_tokens_total")
        started = start()
        wait_until(lambda: self.metric("generation_tokens_total") > before + 3)
        return started

    def open_socket(self):
        host, port = self.http_address.rsplit(":", 1)
        return socket.create_connection((host, int(port)), timeout=TIMEOUT)


def strict_json(data):
    """Python alone reads NaN and Infinity, and bytes that are not UTF-8."""

    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    return json.loads(data.decode(), parse_constant=refuse)


def tokens_and_bits(completion):
    return list(completion.token_ids), bits(completion.logprobs)


def kept_sets(completion):
    ends = np.cumsum(completion.kept_counts)[:-1]
    return [each.tolist() for each in np.split(np.array(completion.kept_token_ids), ends)]


def int32s(text):
    return np.frombuffer(base64.b64decode(text, validate=True), "<i4")


def request_for(surface, stream=False, prompt=PROMPT, **sampling):
    """`sampling` has gRPC's names, which are vLLM's."""
    if surface == SGLANG:
        names = {
            "max_tokens": "max_new_tokens",
            "min_tokens": "min_new_tokens",
            "seed": "sampling_seed",
        }
        renamed = {names.get(name, name): value for name, value in sampling.items()}
        body = {"input_ids": prompt, "sampling_params": renamed, "return_logprob": True}
    elif surface == COMPLETIONS:
        body = {"model": MODEL, "prompt": prompt, "logprobs": 0, "return_token_ids": True}
        body |= sampling
    else:
        body = {"model": MODEL, "token_ids": prompt, "sampling_params": {"logprobs": 0} | sampling}
    return body | {"stream": stream}


def essence(surface, events):
    """Tokens, log-prob bits and finish reason. SGLang's events are cumulative; vLLM's are not."""
    if surface == SGLANG:
        meta = events[-1]["meta_info"]
        entries = meta["output_token_logprobs"]
        tokens, logprobs = [each[1] for each in entries], [each[0] for each in entries]
        return tokens, bits(logprobs), meta["finish_reason"]["type"]
    tokens, logprobs = [], []
    choices = [choice for event in events for choice in event["choices"]]
    for choice in filter(lambda each: each["token_ids"], choices):
        tokens += choice["token_ids"]
        if surface == COMPLETIONS:
            logprobs += choice["logprobs"]["token_logprobs"]
        else:
            logprobs += [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    return tokens, bits(logprobs), choices[-1]["finish_reason"]


def head(path, length, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: 127.0.0.1", "Content-Type: application/json", *headers]
    if length is not None:
        lines.append(f"Content-Length: {length}")
    return "\r\n".join([*lines, "", ""]).encode()
