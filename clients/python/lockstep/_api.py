"""The gRPC API, built from its descriptors, and how to reach a daemon."""

import dataclasses
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

DEFAULT_ADDRESS = "127.0.0.1:50051"


def _load() -> tuple[Any, dict[str, Any]]:
    pool = descriptor_pool.DescriptorPool()
    packed = resources.files("lockstep").joinpath("api.binpb").read_bytes()
    files = descriptor_pb2.FileDescriptorSet.FromString(packed).file
    for file in files:
        pool.Add(file)
    classes = message_factory.GetMessageClassesForFiles([file.name for file in files], pool)
    entries = [nested for each in classes.values() for nested in each.DESCRIPTOR.nested_types]
    return pool, classes | {e.full_name: message_factory.GetMessageClass(e) for e in entries}


# Every class is held for good. protobuf keeps no reference to one, yet hands it to another thread
# while the garbage collector is taking it apart, and using it then crashes the process.
_POOL, _CLASSES = _load()


def message(name: str, **fields: Any) -> Any:
    return _CLASSES[f"lockstep.v1.{name}"](**fields)


def _method(name: str) -> Any:
    service, _, rpc = name.partition(".")
    return _POOL.FindServiceByName(f"lockstep.v1.{service}").methods_by_name[rpc]


def request(name: str, fields: Mapping[str, Any]) -> Any:
    """For an RPC such as "Inference.Score"."""
    return message(_method(name).input_type.name, **fields)


def field_numbers(name: str) -> dict[str, int]:
    fields = _POOL.FindMessageTypeByName(f"lockstep.v1.{name}").fields
    return {field.name: field.number for field in fields}


def enum_values(name: str) -> dict[str, int]:
    """In a caller's words: "pause_mode" has "wait" for PauseMode's PAUSE_MODE_WAIT."""
    values = _POOL.FindEnumTypeByName(f"lockstep.v1.{name.title().replace('_', '')}").values
    return {value.name.lower().removeprefix(f"{name}_"): value.number for value in values}


@dataclasses.dataclass(frozen=True)
class Endpoint:
    address: str
    api_key: str | None = dataclasses.field(repr=False)
    admin_key: str | None = dataclasses.field(repr=False)
    tls: bool
    ca_file: str | os.PathLike[str] | None
    timeout: float | None

    def connect(self, api: Any, more_options: Mapping[str, int] | None = None) -> Any:
        """`api` is grpc or grpc.aio."""
        defaults = {
            "grpc.max_receive_message_length": -1,
            "grpc.keepalive_time_ms": 60_000,  # A host that dies sends no reset.
            "grpc.max_reconnect_backoff_ms": 5_000,  # The default grows to two minutes.
            "grpc.http2.max_pings_without_data": 0,
        }
        options = list({**defaults, **(more_options or {})}.items())
        if not self.tls and self.ca_file is None:
            return api.insecure_channel(self.address, options)
        roots = None if self.ca_file is None else Path(self.ca_file).read_bytes()
        return api.secure_channel(self.address, grpc.ssl_channel_credentials(roots), options)

    def call(
        self, channel: Any, name: str, sent: Any, metadata: Mapping[str, str] | None = None
    ) -> Any:
        """Starts an RPC, given its request, that message's fields, or a stream of encoded ones."""
        service, _, rpc = name.partition(".")
        method, path = _method(name), f"/lockstep.v1.{service}/{rpc}"
        decode = _CLASSES[method.output_type.full_name].FromString
        if method.client_streaming:
            start = channel.stream_unary(path, None, decode)
        else:
            shape = channel.unary_stream if method.server_streaming else channel.unary_unary
            start = shape(path, None, decode)
            sent = (request(name, sent) if isinstance(sent, Mapping) else sent).SerializeToString()
        pairs = list((metadata or {}).items())
        if key := (self.admin_key if service == "Control" else None) or self.api_key:
            pairs.append(("authorization", f"Bearer {key.strip()}"))
        return getattr(start, "future", start)(sent, timeout=self.timeout, metadata=pairs)
