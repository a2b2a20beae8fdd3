"""The gRPC API, built from its descriptors, and how to reach a daemon."""

import dataclasses
import os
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
    return pool, message_factory.GetMessageClassesForFiles([file.name for file in files], pool)


# Every class is held for good. protobuf keeps no reference to one, yet hands it to another thread
# while the garbage collector is taking it apart, and using it then crashes the process.
_POOL, _CLASSES = _load()


def message(name: str, **fields: Any) -> Any:
    return _CLASSES[f"lockstep.v1.{name}"](**fields)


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

    def connect(self, api: Any) -> Any:
        """`api` is grpc or grpc.aio."""
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.keepalive_time_ms", 60_000),  # A host that dies sends no reset.
            ("grpc.max_reconnect_backoff_ms", 5_000),  # The default grows to two minutes.
            ("grpc.http2.max_pings_without_data", 0),
        ]
        if not self.tls and self.ca_file is None:
            return api.insecure_channel(self.address, options)
        roots = None if self.ca_file is None else Path(self.ca_file).read_bytes()
        return api.secure_channel(self.address, grpc.ssl_channel_credentials(roots), options)

    def call(self, channel: Any, name: str, request: Any) -> Any:
        """Starts an RPC such as "Inference.Score". A stream of requests is one of encoded bytes."""
        service, _, rpc = name.partition(".")
        method = _POOL.FindServiceByName(f"lockstep.v1.{service}").methods_by_name[rpc]
        path = f"/lockstep.v1.{service}/{rpc}"
        decode = _CLASSES[method.output_type.full_name].FromString
        if method.client_streaming:
            start = channel.stream_unary(path, None, decode)
        else:
            shape = channel.unary_stream if method.server_streaming else channel.unary_unary
            start = shape(path, None, decode)
            request = message(method.input_type.name, **request).SerializeToString()
        key = (self.admin_key if service == "Control" else None) or self.api_key
        metadata = [("authorization", f"Bearer {key.strip()}")] if key else []
        return getattr(start, "future", start)(request, timeout=self.timeout, metadata=metadata)
