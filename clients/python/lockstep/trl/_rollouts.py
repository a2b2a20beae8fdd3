"""TRL's turns of generation, sampled by the daemon."""

import collections
import functools
from typing import Any, Self
from unittest import mock

from trl.trainer.grpo_trainer import GRPOTrainer

from lockstep._requests import GenerateOptions, derived_seed
from lockstep._results import Completion, ServerInfo
from lockstep.trl import _options
from lockstep.trl._daemons import Daemons


class RolloutTrainer(GRPOTrainer):
    """The daemons get a step's weights before its first rollout, and the last ones at the end."""

    args: Any
    model: Any
    eos_token_ids: list[Any]
    max_completion_length: Any

    def _start_rollouts(self, daemons: Daemons, server: ServerInfo) -> None:
        self._daemons, self._max_model_len = daemons, server.max_model_len
        self._published: int | None = None  # the step whose weights the daemons have
        self._best_step: int | None = None  # set while the model holds a best checkpoint
        self._turns: collections.Counter[str] = collections.Counter()  # by mode, in this step
        self._in_tool_loop = False
        self._end_of_turn_ids = self.eos_token_ids
        self.eos_token_ids = [*self.eos_token_ids, *_options.stop_token_ids(self.args)]
        if self.max_completion_length is None:
            self.max_completion_length = server.max_model_len

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._published = self._best_step = None  # It may load a checkpoint at its start.
        try:
            result = super().train(*args, **kwargs)
            self._publish()
            return result
        finally:
            self.is_in_train = False

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_train:
            self._published = None  # The caller may have changed the weights.
        self._turns["eval"] = 0
        return super().evaluation_loop(*args, **kwargs)

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._published = None
        self._best_step = int(str(self.state.best_model_checkpoint).rpartition("-")[2])

    def _publish(self) -> None:
        step = self.state.global_step if self._best_step is None else self._best_step
        if self._published != step:
            self._daemons.publish(str(step))
            self._published = step
            self._turns.clear()

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        # TRL takes a completion for truncated unless its last token is in this list.
        with mock.patch.object(self, "eos_token_ids", [*self.eos_token_ids, _AnyStopString()]):
            return super()._generate_and_score_completions(inputs)

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> Any:
        sample = functools.partial(self._sample, prompt_ids, images)
        if self._in_tool_loop:  # Ranks take different numbers of these turns.
            return sample()
        self._publish()
        return self._daemons.sampling(sample)

    def _tool_call_loop(self, prompts: Any, prompt_ids: list[list[int]], *others: Any) -> Any:
        histories = [_History(ids, len(ids)) for ids in prompt_ids]
        loop = functools.partial(super()._tool_call_loop, prompts, histories, *others)
        with (
            mock.patch.object(self, "_in_tool_loop", True),
            # TRL drops a tool's result that would fill the context, whose length it reads here.
            mock.patch.object(
                self.model.config, "max_position_embeddings", self._max_model_len, create=True
            ),
        ):
            return self._daemons.sampling(loop)

    def _get_tool_suffix_ids(self, *args: Any, **kwargs: Any) -> Any:
        # TRL drops the first token of a tool's result if it is one of these.
        with mock.patch.object(self, "eos_token_ids", self._end_of_turn_ids):
            return super()._get_tool_suffix_ids(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _sample(self, prompt_ids: list[list[int]], images: Any) -> Any:
        """Token ids, their log-probs, and TRL's sampling_mask."""
        if images is not None and any(images):
            raise ValueError("a prompt or a tool's result holds an image; the daemon serves text")
        key = self.args.seed, self.state.global_step, self.args.process_index
        seed = derived_seed(*key, self._mode, self._turns[self._mode])
        self._turns[self._mode] += 1
        options: GenerateOptions = {
            "seed": seed,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "stop": _options.stop_strings(self.args),
            "stop_sees_special_tokens": True,
            "stop_token_ids": [each for each in self.eos_token_ids if isinstance(each, int)],
            "ignore_eos": True,  # TRL's list decides.
            "logprobs_mode": "processed",
        }
        # TRL repeats each prompt, and the prefix cache computes it once.
        samples = self._daemons.sample(prompt_ids, list(map(self._room, prompt_ids)), options)
        # Either every turn has sets or none has, since TRL joins them.
        truncates = (self.top_k or 0) > 0 or (self.top_p or 1) < 1 or bool(self.min_p)
        kept = [each.kept_token_ids or [] for each in samples] if truncates else None
        return list(map(_token_ids, samples)), [each.logprobs.tolist() for each in samples], kept

    def _room(self, ids: list[int]) -> int:
        """How many tokens the context and the completion's budget leave for a turn."""
        if len(ids) >= self._max_model_len:
            raise ValueError(
                f"a prompt has {len(ids)} tokens, which leaves no room in the daemon's "
                f"--max-model-len of {self._max_model_len}; raise that, or filter the dataset"
            )
        used = len(ids) - ids.prompt_length if isinstance(ids, _History) else 0
        return int(min(self.max_completion_length - used, self._max_model_len - len(ids)))


class _History(list[int]):
    """A prompt that keeps its length when TRL adds turns to it."""

    def __init__(self, ids: list[int], prompt_length: int) -> None:
        super().__init__(ids)
        self.prompt_length = prompt_length

    def __add__(self, turn: list[int]) -> Self:  # type: ignore[override]
        return type(self)([*self, *turn], self.prompt_length)


class _EndOfStopString(int):
    """The token that completed a stop string. Elsewhere the same id ends nothing."""


class _AnyStopString:
    def __eq__(self, token: object) -> bool:
        return isinstance(token, _EndOfStopString)


def _token_ids(sample: Completion) -> list[int]:
    ids = sample.token_ids
    return [*ids[:-1], _EndOfStopString(ids[-1])] if sample.stop_string else ids
