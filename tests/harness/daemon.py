"""Starts a real daemon and talks to it, knowing nothing but what its reflection service says."""

import contextlib
import os
import re
import socket
import ssl
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import grpc
from google.protobuf import descriptor_pool, message_factory

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD_DIR", ROOT / "build"))
BIN = BUILD / "bin"
SERVICE = "lockstep.v1.Inference"
TIMEOUT = 600  # seconds; only a hang should reach it


def clean_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("LOCKSTEP_", "FD_"))}
    return kept | dict(extra or {})


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never held")
        time.sleep(0.01)


def anonymous_bytes(pid: int) -> int:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def children_of(pid: int) -> list[int]:
    listing = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    return list(map(int, listing.stdout.split()))


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def http_get(url: str, ca_file: Path | None = None) -> tuple[int, str]:
    """The status and the body. No proxy is used."""
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=ca_file) if ca_file else None
        ),
    )
    try:
        with opener.open(url, timeout=TIMEOUT) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Daemon:
    """A context manager. It runs on the CPU unless the flags say otherwise.

    `ca_file` and `key` are the client's side of the TLS and API key flags.
    """

    def __init__(
        self,
        model: Path | str,
        *flags: object,
        env: Mapping[str, str] | None = None,
        program: str = "lockstepd",
        ca_file: Path | None = None,
        key: str | None = None,
    ) -> None:
        self.ca_file = ca_file
        self.key = key
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [BIN / program, "--model", model, "--port=0", "--http-port=0", "--device=cpu"]
        self.process = subprocess.Popen(
            [str(part) for part in (*command, *flags)], stderr=self._log, env=clean_environment(env)
        )
        deadline = time.monotonic() + TIMEOUT
        while not (serving := re.search(r"serving on (\S+) ", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"{program} did not start:\n{self.log}")
            time.sleep(0.01)
        self.address = serving[1]
        self.http_address = re.findall(r"HTTP on (\S+);", self.log)[0]
        self.channel = self.connect()

    def connect(self, *options: tuple[str, object]) -> grpc.Channel:
        """A channel with a connection of its own."""
        options += (("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1))
        if self.ca_file is None:
            return grpc.insecure_channel(self.address, options)
        trust = grpc.ssl_channel_credentials(self.ca_file.read_bytes())
        return grpc.secure_channel(self.address, trust, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()
        self.process.terminate()
        try:
            status = self.process.wait(60)
        finally:
            self.process.kill()
        if status != 0:
            raise RuntimeError(f"the daemon ended with status {status}:\n{self.log}")

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    @cached_property
    def methods(self) -> Any:
        from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
            ProtoReflectionDescriptorDatabase,
        )

        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(self.channel))
        service = pool.FindServiceByName(SERVICE)
        # A class that is collected while another thread asks for it crashes the process.
        self._classes = message_factory.GetMessageClassesForFiles([service.file.name], pool)
        return service.methods_by_name

    def get(self, path: str) -> tuple[int, str]:
        scheme = "https" if self.ca_file else "http"
        return http_get(f"{scheme}://{self.http_address}{path}", self.ca_file)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series with those labels, as Prometheus's own parser reads them."""
        from prometheus_client.parser import text_string_to_metric_families

        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"lockstep:{name}" and labels.items() <= sample.labels.items()
        ]
        if not values:
            raise KeyError(name)
        return sum(values)

    def wait_until_idle(self) -> None:
        gauges = ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"]
        wait_until(lambda: not any(map(self.metric, gauges)))

    def anonymous_bytes(self) -> int:
        return anonymous_bytes(self.process.pid)

    def start(
        self,
        name: str,
        *,
        timeout: float = TIMEOUT,
        channel: grpc.Channel | None = None,
        **fields: Any,
    ) -> Any:
        """Starts an RPC. Returns its future, or an iterator over a stream."""
        method = self.methods[name]
        request = self._classes[method.input_type.full_name]
        response = self._classes[method.output_type.full_name]
        wiring = (f"/{SERVICE}/{name}", request.SerializeToString, response.FromString)
        channel = channel or self.channel
        begin = (
            channel.unary_stream(*wiring)
            if method.server_streaming
            else channel.unary_unary(*wiring).future
        )
        metadata = [("authorization", f"Bearer {self.key}")] if self.key else []
        return begin(request(**fields), timeout=timeout, metadata=metadata)

    def parse(self, name: str, request: bytes) -> Any:
        """An RPC's request, from its encoding."""
        type_name = self.methods[name].input_type.full_name
        return self._classes[type_name].FromString(request)

    def call(self, name: str, **fields: Any) -> Any:
        return self.start(name, **fields).result()

    def sample(self, prompt: Sequence[int], **sampling: Any) -> Any:
        """The first completion, with its routes."""
        reply = self.call(
            "Generate", prompt_token_ids=prompt, sampling=sampling, return_routed_experts=True
        )
        return reply.completions[0]

    def score(self, token_ids: Sequence[int], **fields: Any) -> Any:
        return self.call("Score", token_ids=token_ids, return_routed_experts=True, **fields)
