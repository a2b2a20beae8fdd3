import contextlib
import functools
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import grpc

from lockstep import _chats, _groups, _prompts, _readiness, _updates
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

_CONNECTING = threading.Lock()  # No client holds it, so that an unused one can be pickled.


class Client(BaseClient):
    """A client of one daemon or of several replicas, which threads may share.

    A failed call raises LockstepError.
    """

    _sender: Any = None
    _receivers: Any = None  # the replicas in its NCCL group

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._sender is not None:
            self._sender.close()
            self._sender = None
        if self._channel is not None:
            self._channel.close()
            self._channel = None
        if self._replicas is not None:
            self._replicas.close().result()

    def info(self) -> ServerInfo:
        self._model = ServerInfo.parse(self._call("Inference.GetServerInfo"))
        return self._model

    def replicas(self) -> list[ReplicaState]:
        """The state of each address in the client's list. It is empty if it was given no list."""
        return list(self._replicas.states().result()) if self._replicas else []

    def wait_until_ready(self, timeout: float = 600) -> ServerInfo:
        """Waits for the daemon to start, load or wake. A paused one is ready: it takes requests.

        It waits for every replica. After `timeout` seconds it raises UnavailableError.
        """
        if self._replicas is not None:
            self._replicas.wait_until_ready(timeout).result()
            return self.info()
        wait = _readiness.Wait(self._endpoint.address, timeout)
        while True:
            with wait.attempt():
                if wait.ready(wait.check(self._connected())):
                    return self.info()
            wait.require_time_left()
            time.sleep(_readiness.POLL_SECONDS)

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generation:
        model = self._model or self.info()
        fields = self._generate_fields(prompt, options, model)
        return Generation.parse(self._call("Inference.Generate", **fields), model)

    def generate_batch(
        self,
        prompts: Prompts,
        *,
        per_prompt: Sequence[GenerateOptions] | None = None,
        use_tqdm: bool | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Generation]:
        """Sends all at once. If one fails, the rest are cancelled.

        The first prompt gets `seed`, and each other a hash of `seed` and its index. `per_prompt`
        has options for each prompt, which override the common ones. A progress bar shows on a
        terminal, unless `use_tqdm` turns it on or off.
        """
        model = self._model or self.info()
        seeded = each_seeded(prompts, options, per_prompt)
        requests = [self._generate_fields(*each, model) for each in seeded]
        with self._as_batch(requests), progress(len(requests), use_tqdm) as finished:
            replies = self._call_all("Inference.Generate", requests, finished)
        return [Generation.parse(reply, model) for reply in replies]

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Iterator[Generation]:
        """Yields what is new. Closing the iterator cancels the request."""
        model = self._model or self.info()
        call = self._start(
            "Inference.GenerateStream", self._generate_fields(prompt, options, model)
        )
        try:
            with translated_errors():
                for reply in call:
                    yield Generation.parse(reply, model)
        finally:
            call.cancel()

    def score(self, token_ids: TokenIds, **options: Unpack[ScoreOptions]) -> Score:
        reply = self._call("Inference.Score", token_ids=_prompts.token_ids(token_ids), **options)
        return Score.parse(reply, self._model or self.info())

    def score_batch(self, sequences: TokenBatch, **options: Unpack[ScoreOptions]) -> list[Score]:
        """Sends all at once. If one fails, the rest are cancelled."""
        model = self._model or self.info()
        requests = [
            {"token_ids": _prompts.token_ids(each), **options}
            for each in _prompts.each_of(sequences)
        ]
        return [Score.parse(reply, model) for reply in self._call_all("Inference.Score", requests)]

    def trace(
        self, token_ids: TokenIds, *, first_position: int = 0, decode_tokens: int = 0
    ) -> Trace:
        fields = {"first_position": first_position, "decode_tokens": decode_tokens}
        ids = _prompts.token_ids(token_ids)
        return Trace.parse(self._call("Inference.Trace", token_ids=ids, **fields))

    def abort(self, request_id: str | None = None, *, all: bool = False) -> None:
        self._call("Inference.Abort", **abort_fields(request_id, all))

    def tokenize(
        self,
        text: str | _chats.Messages,
        *,
        add_special_tokens: bool | None = None,
        **options: Unpack[_chats.ChatOptions],
    ) -> list[int]:
        """Of a text or a chat. By default, a BOS or the like is added only to a text."""
        fields = _chats.tokenize_fields(text, add_special_tokens, options)
        return list(self._call("Inference.Tokenize", **fields).token_ids)

    def render_chat(self, messages: _chats.Messages, **options: Unpack[_chats.ChatOptions]) -> str:
        """The text that the daemon's chat template makes of the messages."""
        fields = _chats.chat_fields(messages, options)
        return str(self._call("Inference.Tokenize", **fields).text)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        fields = {"token_ids": as_list(token_ids), "skip_special_tokens": skip_special_tokens}
        return str(self._call("Inference.Detokenize", **fields).text)

    def update_weights(
        self,
        named_tensors: _updates.NamedTensors,
        version: str | int | None = None,
        *,
        partial: bool = False,
        transport: _updates.Transport = "stream",
        update_id: str = "",
        base_weight_hash: str = "",
    ) -> Weights:
        """Replaces the daemon's weights with a state_dict's, or with NumPy arrays.

        If any tensor is a DTensor, every rank must call this: they gather one tensor at a time,
        rank 0 sends, and all return or raise alike. "nccl" is for a daemon on other GPUs, and the
        other transports for one on this host; see docs/updates.md. With `base_weight_hash`, the
        update is refused unless the daemon holds those weights when its turn comes.
        """
        with self._aborting_on_error(update_id):
            fields = update_fields(version, partial, update_id)
            fields |= {"base_weight_hash": base_weight_hash}
            return _updates.update(
                lambda messages: self._start("Control.UpdateWeights", messages),
                named_tensors,
                fields,
                transport,
                lambda: self._nccl_sender(fields),
            )

    def update_weights_from_disk(
        self,
        path: Folder,
        version: str | int | None = None,
        *,
        partial: bool = False,
        update_id: str = "",
        keep_weight_version: bool = False,
    ) -> Weights:
        """`path` is a safetensors folder as the daemon sees it."""
        with self._aborting_on_error(update_id):
            fields = update_fields(version, partial, update_id)
            fields |= {"path": os.fspath(path), "keep_weight_version": keep_weight_version}
            return Weights.parse(self._call("Control.UpdateWeightsFromDisk", **fields))

    def begin_update(self, update_id: str = "") -> str:
        """Opens a transaction, and returns the `update_id` that makes an update a part of it."""
        update_id = update_id or uuid.uuid4().hex
        self._call("Control.BeginUpdate", update_id=update_id)
        return update_id

    def commit_update(
        self,
        update_id: str,
        version: str | int | None = None,
        *,
        partial: bool = False,
        parts: int | None = None,
    ) -> Weights:
        """Serves what the parts have written. Unless `partial`, that must be every tensor.

        With `parts`, the transaction fails unless exactly that many have been written.
        """
        fields = update_fields(version, partial, update_id)
        return Weights.parse(self._call("Control.CommitUpdate", parts=parts, **fields))

    def abort_update(self, update_id: str) -> None:
        """If a part has been written, nothing is served until its tensors are sent again."""
        self._call("Control.AbortUpdate", update_id=update_id)

    def pull_weights(
        self, source_dir: Folder, target_version: int, *, local_checkpoint_dir: Folder = ""
    ) -> None:
        """Brings the daemon's --local-checkpoint-dir to a version published in `source_dir`."""
        fields = pull_fields(source_dir, target_version, local_checkpoint_dir)
        self._call("Control.PullWeights", **fields)

    def join_broadcast(
        self,
        *,
        rank_offset: int,
        world_size: int,
        nccl_unique_id: bytes | None = None,
        vllm_store: _groups.StoreAddress | None = None,
        torch_store: _groups.StoreAddress | None = None,
        group_name: str = "",
    ) -> bytes:
        """Has the daemon join the caller's own NCCL group, and returns its id, if it has one yet.

        The caller must be joining meanwhile, on another thread; see docs/updates.md.
        """
        _groups.require_one_daemon(self._replicas)
        fields = _groups.rendezvous_fields(nccl_unique_id, vllm_store, torch_store)
        fields |= {"rank_offset": rank_offset, "world_size": world_size, "group_name": group_name}
        return bytes(self._call("Control.JoinBroadcast", **fields).nccl_unique_id)

    def receive_broadcast(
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
        """An update with the tensors that the caller broadcasts meanwhile, in this order."""
        _groups.require_one_daemon(self._replicas)
        packing = {"packed_bytes": packed_bytes, "split_tensors": split_tensors}
        fields = update_fields(version, partial, update_id)
        sent = _groups.announcement(
            tensors, broadcast={"group_name": group_name} | packing, **fields
        )
        with translated_errors():
            return Weights.parse(self._start("Control.UpdateWeights", sent).result())

    def leave_broadcast(self, group_name: str = "") -> None:
        self._call("Control.LeaveBroadcast", group_name=group_name)

    def set_weight_version(self, version: str | int) -> Weights:
        """Gives the weights that are being served another name."""
        return Weights.parse(self._call("Control.SetWeightVersion", weight_version=str(version)))

    def reset_prefix_cache(self) -> None:
        self._call("Control.ResetPrefixCache")

    def pause(self, mode: PauseMode = "wait", *, holder: str = "") -> None:
        """It lasts until `resume` names the same holder. Callers with no name share one pause."""
        self._call("Control.Pause", **pause_fields(mode, holder))

    def resume(self, *, holder: str = "") -> None:
        self._call("Control.Resume", holder=holder)

    def sleep(self, level: int = 1) -> None:
        self._call("Control.Sleep", level=level)

    def wake(self) -> None:
        self._call("Control.Wake")

    @contextlib.contextmanager
    def _aborting_on_error(self, update_id: str) -> Iterator[None]:
        """The daemon cannot know of a part that failed before it got there."""
        try:
            yield
        except Exception:
            if update_id:
                with contextlib.suppress(LockstepError):
                    self.abort_update(update_id)
            raise

    def _nccl_sender(self, manifest: dict[str, Any]) -> Any:
        from lockstep.torch._broadcast import Sender

        if self._replicas is None:
            self._sender = self._sender or Sender(
                self.info().world_size,
                lambda **fields: self._start("Control.JoinBroadcast", fields),
            )
            return self._sender
        receivers = self._replicas.receivers(manifest).result()
        if self._sender is None or set(receivers) != set(self._receivers):
            if self._sender is not None:
                self._sender.close()
            ranks = sum(ServerInfo.parse(each.report.info).world_size for each in receivers)
            join = functools.partial(self._replicas.join_broadcast, receivers)
            self._sender, self._receivers = Sender(ranks, join), receivers
        return self._sender

    def _connected(self) -> Any:
        with _CONNECTING:
            self._channel = self._channel or self._endpoint.connect(grpc)
            return self._channel

    def _start(self, name: str, request: Any) -> Any:
        if self._replicas is not None:
            return self._replicas.start(name, request)
        return self._endpoint.call(self._connected(), name, request)

    def _call(self, name: str, **fields: Any) -> Any:
        return self._call_all(name, [fields])[0]

    def _call_all(
        self, name: str, requests: Sequence[Any], on_reply: Callable[[Any], None] = lambda _: None
    ) -> list[Any]:
        calls = []
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            for request in requests:
                calls.append(self._start(name, request))
                calls[-1].add_done_callback(ended.put)
            with translated_errors():
                for _ in calls:
                    on_reply(ended.get().result())
            return [call.result() for call in calls]
        finally:
            for call in calls:
                call.cancel()
