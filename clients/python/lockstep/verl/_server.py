"""The Ray actor that owns a replica's daemon on one node, and that verl's agent loops call."""

import asyncio
import dataclasses
import json
from typing import Any

import numpy as np
from verl.utils import normalize_token_ids
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.net_utils import get_free_port
from verl.workers.rollout.replica import TokenOutput

from lockstep._async_client import AsyncClient
from lockstep._errors import UnavailableError
from lockstep._results import DraftCounts, Generation, ServerInfo, Trace
from lockstep.verl._daemon import Daemon
from lockstep.verl._mtp_head import read_mtp_head
from lockstep.verl._options import NAME, Options

_POLL_SECONDS = 0.05


def actor_name(replica: int, node: int = 0) -> str:
    return f"{NAME}_server_{replica}_{node}"


def _draft_fields(generation: Generation) -> dict[str, int]:
    """verl's mean acceptance length is per step, so the steps without drafts count too."""
    [sample], [counts] = generation.completions, generation.draft_counts or [DraftCounts(0)]
    return {
        "spec_num_draft_tokens": counts.draft_tokens,
        "spec_num_accepted_tokens": counts.accepted_tokens,
        "spec_num_verify_steps": len(sample.token_ids) - counts.accepted_tokens,
    }


class Server:
    """On a replica's first node it has the daemon's API. On the others it only keeps ranks alive.

    A sleeping daemon refuses requests, and verl sends them at any time, so they wait here.
    """

    def __init__(self, config: Any, model_config: Any) -> None:
        self._config, self._options = config, Options.parse(config)
        self._model_config = omega_conf_to_dataclass(model_config)
        self._max_model_len = config.max_model_len or config.prompt_length + config.response_length
        self._step: int | None = None  # of the weights
        self._asleep = self._paused = self._rejecting = False
        self._changed = asyncio.Condition()
        self._running = 0

    async def free_port(self, host: str) -> int:
        return int(get_free_port(host)[0])

    async def start(self, placement: dict[str, Any], environment: dict[str, str]) -> None:
        """`placement` has the flags that say which devices and nodes the daemon has."""
        config, options = self._config, self._options
        # verl means the tokens of a replica's step, and the daemon those of each group's.
        share = -(-config.max_num_batched_tokens // config.data_parallel_size)
        flags = {
            "dequantize": True,  # The actor sends bf16, whatever the checkpoint held.
            **options.flags,
            **placement,
            **dataclasses.asdict(options.precision),
            "arithmetic": options.arithmetic or "auto",
            "max_model_len": self._max_model_len,
            "max_num_seqs": config.max_num_seqs,
            "max_num_batched_tokens": share,
            "gpu_memory_utilization": config.gpu_memory_utilization,
            "enable_prefix_caching": config.enable_prefix_caching,
        }
        if options.speculative_config:
            flags["speculative_config"] = json.dumps(options.speculative_config)
        # This is the thread of the actor's event loop, which lasts as long as the actor.
        self._daemon = Daemon(options.program, self._model_config, flags, environment)

    async def connect(self) -> None:
        """Returns once the daemon serves."""
        self._address = await asyncio.to_thread(self._daemon.address)
        self._client = AsyncClient(self._address, api_key=self._daemon.key)
        drafting = (await self._client.info()).speculative_config
        if drafting and drafting.method == "mtp":
            head = await asyncio.to_thread(read_mtp_head, self._model_config)
            await self._client.update_weights(head, partial=True)

    async def require_running(self) -> None:
        self._daemon.require_running()

    async def remove_files(self) -> None:
        self._daemon.remove_files()

    async def stop(self) -> None:
        self._daemon.kill()

    async def credentials(self) -> tuple[str, str]:
        """The address and the key, for a worker on this node."""
        self._daemon.require_running()
        return self._address, self._daemon.key

    async def set_global_steps(self, step: int) -> None:
        self._step = step

    async def info(self) -> ServerInfo:
        return await self._client.info()

    async def trace(self, token_ids: list[int], **options: Any) -> Trace:
        return await self._client.trace(token_ids, **options)

    async def generate(
        self, request_id: str, prompt_ids: Any, sampling_params: dict[str, Any], **media: Any
    ) -> TokenOutput:
        """`extra_fields["lockstep"]` has the step of each token's weights, and the kept sets."""
        if given := [name for name, value in media.items() if name.endswith("_data") and value]:
            raise ValueError(f"a request has {given[0]}, and the daemon serves text only")
        prompt = normalize_token_ids(prompt_ids)
        options = self._generate_options(len(prompt), sampling_params)
        async with self._changed:
            await self._changed.wait_for(
                lambda: self._rejecting or not (self._asleep or self._paused)
            )
            if self._rejecting:
                fields = {"global_steps": self._step}
                return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=fields)
            self._running += 1
        try:
            generation = await self._client.generate(prompt, request_id=request_id, **options)
        except UnavailableError:
            self._daemon.require_running()
            raise
        finally:
            self._running -= 1

        [sample] = generation.completions
        steps = np.empty(len(sample.token_ids), np.int32)
        for span in sample.weight_versions:
            steps[span.first_token :] = int(span.weight_version)
        return TokenOutput(
            token_ids=sample.token_ids,
            log_probs=sample.logprobs.tolist(),
            routed_experts=sample.routed_experts,
            stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
            extra_fields={
                "global_steps": self._step,
                "num_cached_tokens": generation.cached_tokens,
                **(_draft_fields(generation) if self._options.speculative_config else {}),
                NAME: (steps, sample.kept_token_ids),
            },
        )

    def _generate_options(self, prompt_length: int, sampling_params: dict[str, Any]) -> Any:
        config, given = self._config, dict(sampling_params)
        if (room := self._max_model_len - prompt_length) < 1:
            raise ValueError(
                f"a prompt has {prompt_length} tokens, which leaves no room in a context of "
                f"{self._max_model_len}; raise actor_rollout_ref.rollout.max_model_len"
            )
        if given.pop("n", 1) != 1:
            raise ValueError(f"n is {sampling_params['n']}; ask once for each sample")
        given.pop("logprobs", None)  # The comparison needs them, whatever verl asks for.
        # Later turns share the response's budget with the earlier ones.
        budget = config.response_length - max(0, prompt_length - config.prompt_length)
        wanted = given.pop("max_tokens", given.pop("max_new_tokens", None))
        return {
            "ignore_eos": config.ignore_eos,
            "return_routed_experts": config.enable_rollout_routing_replay,
            **given,
            "max_tokens": max(1, min(budget if wanted is None else wanted, room)),
            "logprobs_mode": self._options.logprobs_mode,
        }

    async def sleep(self) -> None:
        """Lets the requests in flight finish. verl calls it before it trains on a batch."""
        self._daemon.require_running()  # verl would just drop the samples of a dead daemon.
        if self._config.free_cache_engine and self._config.enable_sleep_mode and not self._asleep:
            self._asleep = True
            while self._running:
                await asyncio.sleep(_POLL_SECONDS)
            # With LoRA the base stays in host memory, so that only adapted tensors are sent.
            await self._client.sleep(1 if self._model_config.lora_rank > 0 else 2)

    async def wake_up(self) -> None:
        if self._asleep:
            await self._client.wake()
            self._asleep = False
            await self._notify()

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Later requests wait for resume_generation, or else come back aborted at once."""
        self._paused, self._rejecting = True, reject_request
        await self._notify()
        while self._running:  # One may still be on its way to the daemon.
            await self._client.abort(all=True)
            await asyncio.sleep(_POLL_SECONDS)

    async def resume_generation(self) -> None:
        self._paused = self._rejecting = False
        await self._notify()

    async def clear_kv_cache(self) -> None:
        await self._client.reset_prefix_cache()

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
