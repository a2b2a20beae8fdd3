"""Seeds the requests of any agent loop, and notes how each token of its result was sampled.

verl gives a group n equal requests with random ids, and its loops pass on only the tokens and their
log-probs. So a Trajectory is kept beside each loop, in the context of its task.
"""

import collections
import contextvars
import dataclasses
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
import transfer_queue
import xxhash
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, AgentLoopWorkerTQ
from verl.utils import normalize_token_ids
from verl.utils.tensordict_utils import get_non_tensor_data, list_of_dict_to_tensordict
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient

from lockstep._requests import derived_seed
from lockstep.verl import _batches
from lockstep.verl._options import NAME

_SEED = "lockstep_seed"  # a field of each prompt


class _Reply(NamedTuple):
    prompt_length: int
    tokens: Any  # with the prompt's
    logprobs: list[float]
    steps: Any
    kept: list[Any] | None


@dataclasses.dataclass
class Trajectory:
    """One run of an agent loop."""

    seed: int
    trained: bool  # or only validated
    _asked: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    _replies: list[_Reply] = dataclasses.field(default_factory=list)

    def seed_for(self, prompt: list[int]) -> int:
        """The order of requests with different prompts does not matter, so they may overlap."""
        digest = xxhash.xxh3_64_intdigest(np.array(prompt, np.int64).tobytes())
        self._asked[digest] += 1
        return derived_seed(self.seed, digest, self._asked[digest])

    def record(self, prompt: list[int], output: Any, steps: Any, kept: list[Any] | None) -> None:
        tokens = np.array(prompt + output.token_ids, np.int32)
        self._replies.append(_Reply(len(prompt), tokens, list(output.log_probs), steps, kept))

    def annotate(self, output: Any) -> dict[str, torch.Tensor]:
        """The fields for one of the loop's outputs, which also gets log-probs if it has none."""
        tokens, start = np.array(output.prompt_ids + output.response_ids), len(output.prompt_ids)
        steps, logprobs = np.full(len(tokens), _batches.UNKNOWN_STEP), np.zeros(len(tokens))
        sets: list[Any] = [()] * len(tokens)
        for reply in self._replies:
            # A reply holds as far as the output has its tokens, after the very same prompt.
            length = min(len(tokens), len(reply.tokens))
            end = np.append(tokens[:length] == reply.tokens[:length], False).argmin()
            if (count := end - reply.prompt_length) > 0:
                steps[end - count : end] = reply.steps[:count]
                logprobs[end - count : end] = reply.logprobs[:count]
                sets[end - count : end] = reply.kept[:count] if reply.kept else [()] * count
        if output.response_logprobs is None:
            output.response_logprobs = logprobs[start:].tolist()
        return {
            _batches.STEPS: torch.from_numpy(steps[start:]),
            _batches.KEPT: _batches.encode_sets(sets[start:]),
        }


TRAJECTORY: contextvars.ContextVar[Trajectory] = contextvars.ContextVar("trajectory")


class _Seeding:
    async def generate(self, request_id: str, **request: Any) -> Any:
        if trajectory := TRAJECTORY.get(None):
            seed = trajectory.seed_for(normalize_token_ids(request["prompt_ids"]))
            given = request["sampling_params"]
            if given.get("seed") is not None:  # Alone it would make a group's samples equal.
                seed = derived_seed(seed, int(given["seed"]))
            own = {"omit_kept_token_ids": not trajectory.trained}
            request["sampling_params"] = own | given | {"seed": seed}
        return await super().generate(request_id, **request)  # type: ignore[misc]


class _Recording(LLMServerClient):  # type: ignore[misc]
    async def generate(self, request_id: str, **request: Any) -> Any:
        output = await super().generate(request_id, **request)
        sampling = output.extra_fields.pop(NAME, None)
        if sampling and (trajectory := TRAJECTORY.get(None)):
            trajectory.record(normalize_token_ids(request["prompt_ids"]), output, *sampling)
        return output


class ServerClient(_Seeding, _Recording):
    pass


class ResumingServerClient(_Seeding, FullyAsyncLLMServerClient, _Recording):  # type: ignore[misc]
    """The parts of an aborted request have one seed, and each is recorded with its own weights."""


class AgentLoopWorker(AgentLoopWorkerTQ.__ray_actor_class__):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Ray would pickle the inherited one with a copy of its class, in which super() fails.
        super().__init__(*args, **kwargs)

    async def _run_agent_loop(
        self, sampling_params: dict[str, Any], trajectory: dict[str, Any], **sample: Any
    ) -> Any:
        seed = derived_seed(int(sample.pop(_SEED)), sample["session_id"])
        TRAJECTORY.set(Trajectory(seed, trained=not trajectory["validate"]))
        return await super()._run_agent_loop(sampling_params, trajectory, **sample)

    async def _agent_loop_postprocess(self, output: Any, validate: bool, **sample: Any) -> None:
        outputs = output if isinstance(output, list) else [output]
        fields = [] if validate else [TRAJECTORY.get().annotate(each) for each in outputs]
        await super()._agent_loop_postprocess(output, validate, **sample)
        if fields:  # The trainer takes no sample before this loop has returned.
            await transfer_queue.async_kv_batch_put(
                keys=[f"{sample['uid']}_{sample['session_id']}_{i}" for i in range(len(fields))],
                fields=list_of_dict_to_tensordict(fields),
                partition_id="train",
            )


class AgentLoopManager(AgentLoopManagerTQ):  # type: ignore[misc]
    """Gives each prompt a seed, from rollout.seed, the step and its place among the step's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.agent_loop_workers_class = ray.remote(AgentLoopWorker)
        self._prompts: collections.Counter[tuple[int, bool]] = collections.Counter()

    def generate_sequences(self, prompts: Any) -> None:
        key = int(prompts["global_steps"]), get_non_tensor_data(prompts, "validate", False)
        places = range(self._prompts[key], self._prompts[key] + len(prompts))
        self._prompts[key] = places.stop
        seeds = [derived_seed(self.rollout_config.seed, *key, place) for place in places]
        prompts[_SEED] = torch.tensor(seeds)
        super().generate_sequences(prompts)
