"""The requests for a trainer that has an NCCL group of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

from lockstep import _api, _tensors

StoreAddress = tuple[str, int]  # the host and the port of a torch TCPStore


def require_one_daemon(replicas: object) -> None:
    if replicas is not None:
        raise ValueError(
            "each daemon has its own ranks in a trainer's group; use a client of one address"
        )


def rendezvous_fields(
    nccl_unique_id: bytes | None, vllm_store: StoreAddress | None, torch_store: StoreAddress | None
) -> dict[str, Any]:
    stores = {"vllm_store": vllm_store, "torch_store": torch_store}
    fields: dict[str, Any] = {
        name: {"host": store[0], "port": store[1]} for name, store in stores.items() if store
    }
    if nccl_unique_id is not None:
        fields["nccl_unique_id"] = nccl_unique_id
    if len(fields) != 1:
        raise ValueError("give exactly one of nccl_unique_id, vllm_store and torch_store")
    return fields


def announcement(tensors: Mapping[str, Any], **manifest: Any) -> Iterator[bytes]:
    """The messages of an UpdateWeights call whose bytes are broadcast."""
    manifest["tensors"] = [_tensors.describe(*pair) for pair in tensors.items()]
    return iter([_api.message("UpdateWeightsRequest", manifest=manifest).SerializeToString()])
