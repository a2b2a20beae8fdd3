import asyncio
import concurrent.futures
import contextlib
import os
import uuid
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

import grpc

from lockstep import _chats, _groups, _prompts, _readiness, _updates
from lockstep._client import Client
from lockstep._errors import LockstepError, translated_errors
from lockstep._progress import progress
from lockstep._prompts import Prompt, Prompts, TokenBatch, TokenIds, as_list
from lockstep._requests import (
    BaseClient,
    Folder,
    GenerateOptions,
    PauseMode,
    ScoreOptions,
    abort_fields,
    each_seeded,
    pause_fields,
    pull_fields,
    update_fields,
)
from lockstep._results import Generation, ReplicaState, Score, ServerInfo, Trace, Weights

Result = TypeVar("Result")


class AsyncClient(BaseClient):
    """Client, for one asyncio loop. Cancelling a task cancels its request."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close()
        if self._replicas is not None:
            await asyncio.wrap_future(self._replicas.close())

    async def info(self) -> ServerInfo:
        self._model = ServerInfo.parse(await self._call("Inference.GetServerInfo"))
        return self._model

    async def replicas(self) -> list[ReplicaState]:
        return list(await asyncio.wrap_future(self._replicas.states())) if self._replicas else []

    async def wait_until_ready(self, timeout: float = 600) -> ServerInfo:
        if self._replicas is not None:
            await asyncio.wrap_future(self._replicas.wait_until_ready(timeout))
            return await self.info()
        wait = _readiness.Wait(self._endpoint.address, timeout)
        while True:
            with wait.attempt():
                if wait.ready(await wait.check(self._connected())):
                    return await self.info()
            wait.require_time_left()
            await asyncio.sleep(_readiness.POLL_SECONDS)

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generation:
        model = self._model or await self.info()
        fields = self._generate_fields(prompt, options, model)
        return Generation.parse(await self._call("Inference.Generate", **fields), model)

    async def generate_batch(
        self,
        prompts: Prompts,
        *,
        per_prompt: Sequence[GenerateOptions] | None = None,
        use_tqdm: bool | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Generation]:
        model = self._model or await self.info()
        seeded = each_seeded(prompts, options, per_prompt)
        requests = [self._generate_fields(*each, model) for each in seeded]
        with self._as_batch(requests), progress(len(requests), use_tqdm) as finished:

            async def generate(fields: dict[str, Any]) -> Generation:
                finished(reply := await self._call("Inference.Generate", **fields))
                return Generation.parse(reply, model)

            return await _all(map(generate, requests))

    async def stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> AsyncIterator[Generation]:
        model = self._model or await self.info()
        call = self._start(
            "Inference.GenerateStream", self._generate_fields(prompt, options, model)
        )
        try:
            with translated_errors():
                async for reply in call:
                    yield Generation.parse(reply, model)
        finally:
            call.cancel()

    async def score(self, token_ids: TokenIds, **options: Unpack[ScoreOptions]) -> Score:
        ids = _prompts.token_ids(token_ids)
        reply = await self._call("Inference.Score", token_ids=ids, **options)
        return Score.parse(reply, self._model or await self.info())

    async def score_batch(
        self, sequences: TokenBatch, **options: Unpack[ScoreOptions]
    ) -> list[Score]:
        if self._model is None:
            await self.info()
        return await _all(self.score(each, **options) for each in _prompts.each_of(sequences))

    async def trace(
        self, token_ids: TokenIds, *, first_position: int = 0, decode_tokens: int = 0
    ) -> Trace:
        fields = {"first_position": first_position, "decode_tokens": decode_tokens}
        ids = _prompts.token_ids(token_ids)
        return Trace.parse(await self._call("Inference.Trace", token_ids=ids, **fields))

    async def abort(self, request_id: str | None = None, *, all: bool = False) -> None:
        await self._call("Inference.Abort", **abort_fields(request_id, all))

    async def tokenize(
        self,
        text: str | _chats.Messages,
        *,
        add_special_tokens: bool | None = None,
        **options: Unpack[_chats.ChatOptions],
    ) -> list[int]:
        fields = _chats.tokenize_fields(text, add_special_tokens, options)
        return list((await self._call("Inference.Tokenize", **fields)).token_ids)

    async def render_chat(
        self, messages: _chats.Messages, **options: Unpack[_chats.ChatOptions]
    ) -> str:
        fields = _chats.chat_fields(messages, options)
        return str((await self._call("Inference.Tokenize", **fields)).text)

    async def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False
    ) -> str:
        fields = {"token_ids": as_list(token_ids), "skip_special_tokens": skip_special_tokens}
        return str((await self._call("Inference.Detokenize", **fields)).text)

    def update_weights(
        self,
        named_tensors: _updates.NamedTensors,
        version: str | int | None = None,
        *,
        partial: bool = False,
        transport: _updates.Transport = "stream",
        update_id: str = "",
        base_weight_hash: str = "",
    ) -> Coroutine[Any, Any, Weights]:
        """Sends in a thread, since copying tensors blocks. Cancelling the task does not stop it.

        If a tensor changes between this call and the end of the update, the update fails. So the
        checksums are taken here, and not in the coroutine, which a task may begin much later.
        """
        with self._blocking() as client, client._aborting_on_error(update_id):
            snapshot = _updates.snapshot_of(named_tensors)

        def update() -> Weights:
            with self._blocking() as client:
                return client.update_weights(
                    snapshot,
                    version,
                    partial=partial,
                    transport=transport,
                    base_weight_hash=base_weight_hash,
                    update_id=update_id,
                )

        return asyncio.to_thread(update)

    async def update_weights_from_disk(
        self,
        path: Folder,
        version: str | int | None = None,
        *,
        partial: bool = False,
        update_id: str = "",
        keep_weight_version: bool = False,
    ) -> Weights:
        try:
            fields = update_fields(version, partial, update_id)
            fields |= {"path": os.fspath(path), "keep_weight_version": keep_weight_version}
            return Weights.parse(await self._call("Control.UpdateWeightsFromDisk", **fields))
        except Exception:
            if update_id:
                with contextlib.suppress(LockstepError):
                    await self.abort_update(update_id)
            raise

    async def begin_update(self, update_id: str = "") -> str:
        update_id = update_id or uuid.uuid4().hex
        await self._call("Control.BeginUpdate", update_id=update_id)
        return update_id

    async def commit_update(
        self,
        update_id: str,
        version: str | int | None = None,
        *,
        partial: bool = False,
        parts: int | None = None,
    ) -> Weights:
        fields = update_fields(version, partial, update_id)
        return Weights.parse(await self._call("Control.CommitUpdate", parts=parts, **fields))

    async def abort_update(self, update_id: str) -> None:
        await self._call("Control.AbortUpdate", update_id=update_id)

    async def pull_weights(
        self, source_dir: Folder, target_version: int, *, local_checkpoint_dir: Folder = ""
    ) -> None:
        fields = pull_fields(source_dir, target_version, local_checkpoint_dir)
        await self._call("Control.PullWeights", **fields)

    async def join_broadcast(
        self,
        *,
        rank_offset: int,
        world_size: int,
        nccl_unique_id: bytes | None = None,
        vllm_store: _groups.StoreAddress | None = None,
        torch_store: _groups.StoreAddress | None = None,
        group_name: str = "",
    ) -> bytes:
        _groups.require_one_daemon(self._replicas)
        fields = _groups.rendezvous_fields(nccl_unique_id, vllm_store, torch_store)
        fields |= {"rank_offset": rank_offset, "world_size": world_size, "group_name": group_name}
        return bytes((await self._call("Control.JoinBroadcast", **fields)).nccl_unique_id)

    async def receive_broadcast(
        self,
        tensors: Mapping[str, Any],
        version: str | int | None = None,
        *,
        group_name: str = "",
        packed_bytes: int = 0,
        split_tensors: bool = False,
        partial: bool = False,
        update_id: str = "",
    ) -> Weights:
        _groups.require_one_daemon(self._replicas)
        packing = {"packed_bytes": packed_bytes, "split_tensors": split_tensors}
        fields = update_fields(version, partial, update_id)
        sent = _groups.announcement(
            tensors, broadcast={"group_name": group_name} | packing, **fields
        )
        with translated_errors():
            return Weights.parse(await self._start("Control.UpdateWeights", sent))

    async def leave_broadcast(self, group_name: str = "") -> None:
        await self._call("Control.LeaveBroadcast", group_name=group_name)

    async def set_weight_version(self, version: str | int) -> Weights:
        return Weights.parse(
            await self._call("Control.SetWeightVersion", weight_version=str(version))
        )

    async def reset_prefix_cache(self) -> None:
        await self._call("Control.ResetPrefixCache")

    async def pause(self, mode: PauseMode = "wait", *, holder: str = "") -> None:
        await self._call("Control.Pause", **pause_fields(mode, holder))

    async def resume(self, *, holder: str = "") -> None:
        await self._call("Control.Resume", holder=holder)

    async def sleep(self, level: int = 1) -> None:
        await self._call("Control.Sleep", level=level)

    async def wake(self) -> None:
        await self._call("Control.Wake")

    @contextlib.contextmanager
    def _blocking(self) -> Iterator[Client]:
        """It borrows the replicas, so that this client knows what it has sent them."""
        with Client(**vars(self._endpoint)) as client:
            client._replicas = self._replicas
            try:
                yield client
            finally:
                client._replicas = None

    def _connected(self) -> Any:
        self._channel = self._channel or self._endpoint.connect(grpc.aio)
        return self._channel

    def _start(self, name: str, request: Any) -> Any:
        if self._replicas is None:
            return self._endpoint.call(self._connected(), name, request)
        call = self._replicas.start(name, request)
        return asyncio.wrap_future(call) if isinstance(call, concurrent.futures.Future) else call

    async def _call(self, name: str, **fields: Any) -> Any:
        with translated_errors():
            return await self._start(name, fields)


async def _all(calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """If one fails, the rest are cancelled."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
