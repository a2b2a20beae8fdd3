"""Brings daemons to a model's weights, by sending the tensors that they lack."""

import dataclasses
import math
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch.distributed as distributed
from torch import nn

from lockstep import _ranks
from lockstep._client import Client
from lockstep._errors import LockstepError
from lockstep._results import ServerInfo, Weights
from lockstep._snapshot import Snapshot
from lockstep._updates import Transport
from lockstep.torch._served import Served, reshard, served_tensors


class _Sent(NamedTuple):
    """A client's last update: the daemon's hash after it, and the tensors that gave that hash."""

    hash: str
    checksums: dict[str, tuple[int, ...]]


_ABSENT = ("lost", "refused")
_LAST_SENT: weakref.WeakKeyDictionary[Client, _Sent] = weakref.WeakKeyDictionary()


def update_weights(
    model: nn.Module,
    client: Client,
    version: str | int | None = None,
    *,
    transport: Transport = "stream",
    senders: Collection[int] = (0,),
) -> Weights:
    """Sends the weights that the model computes with, so that the daemon gets its `weight_hash`.

    The model may be wrapped in DDP, torch.compile, PEFT or checkpoint wrappers. Shards are gathered
    and LoRA adapters merged, one tensor at a time. If the daemon still holds what this client last
    sent it, only the tensors that have changed are sent.

    If the model is sharded, every rank must call this, and all return or raise alike. Each rank in
    `senders` then updates its own client's daemon, and a daemon that several share is updated once.
    Any other model is sent by the process that calls, whatever its rank.
    """
    if not isinstance(client, Client):
        raise TypeError(f"client must be a lockstep.Client, and is a {type(client).__name__}")
    sharded = reshard(model)
    rank = distributed.get_rank() if sharded else 0
    daemons = _daemons_of(senders, client) if sharded else {rank: _info(client)}
    _, served = served_tensors(model, _precision_of(daemons), "update_weights")
    pairs = [(name, _for_transport(name, each, transport)) for name, each in served.items()]
    snapshot = Snapshot(pairs, senders=daemons.keys())
    checksums = snapshot.checksums()

    last = _LAST_SENT.get(client)
    changed = _changed(last, daemons[rank], checksums) if rank in daemons else set()
    changed = set().union(*(_ranks.gather(changed) if sharded else [changed]))
    # An update needs a tensor. Unlike a mere renaming, it checks what the daemon holds.
    changed = changed or {min(served, key=lambda name: math.prod(served[name].shape))}
    weights = None
    if len(changed) < len(checksums):
        try:
            weights = client.update_weights(
                snapshot.only(changed),
                version,
                partial=True,
                base_weight_hash=last.hash if last else "",
                transport=transport,
            )
        except LockstepError as error:  # The daemon's weights may have changed since we looked.
            if error.code != "FAILED_PRECONDITION":
                raise
    weights = weights or client.update_weights(snapshot, version, transport=transport)
    _LAST_SENT[client] = _Sent(weights.hash, checksums)
    return weights


def _changed(last: _Sent | None, daemon: ServerInfo, checksums: dict[str, Any]) -> set[str]:
    """Only a complete update can take the place of a transaction that someone has left open."""
    if last is None or last.hash != daemon.weight_hash or daemon.open_update_id:
        return set(checksums)
    return {name for name, checksum in checksums.items() if last.checksums.get(name) != checksum}


def _daemons_of(senders: Collection[int], client: Client) -> dict[int, ServerInfo]:
    """By the lowest sender of each."""
    ranks = set(range(distributed.get_world_size()))
    given = _ranks.gather(sorted(set(senders)))
    if not given[0] or not ranks.issuperset(given[0]) or any(each != given[0] for each in given):
        odd = next((each for each in given if each != given[0]), None)
        raise ValueError(
            f"senders is {given[0]}{'' if odd is None else f' on rank 0 and {odd} on another'}; "
            f"give every rank the same set of one or more ranks below {len(ranks)}"
        )
    sends = distributed.get_rank() in senders
    infos = _ranks.gather(_ranks.together(lambda: _info(client) if sends else None))
    return _ranks.one_for_each_daemon({rank: info for rank, info in enumerate(infos) if info})


def _info(client: Client) -> ServerInfo:
    """It has no hash if a replica is behind, so that all get every tensor and that one rejoins."""
    info = client.info()
    hashes = {each.weight_hash for each in client.replicas() if each.state not in _ABSENT}
    return info if hashes <= {info.weight_hash} else dataclasses.replace(info, weight_hash="")


def _precision_of(daemons: dict[int, ServerInfo]) -> Any:
    (first, precision), *others = ((rank, info.precision) for rank, info in daemons.items())
    for rank, other in others:
        if other != precision:
            raise ValueError(
                f"rank {first}'s daemon has {precision}, and rank {rank}'s has {other}; start "
                "them with the same flags"
            )
    return precision


def _for_transport(name: str, tensor: Served, transport: Transport) -> Any:
    """Over CUDA IPC the daemon reads all tensors where they lie, and rounds them itself."""
    if transport != "cuda_ipc":
        return tensor
    if tensor.is_merged:
        raise ValueError(
            f"{name} has an adapter, and cuda_ipc would hold every merged tensor at once; use "
            "another transport"
        )
    return tensor.sources[0]
