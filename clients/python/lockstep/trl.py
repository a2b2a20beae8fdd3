"""TRL's GRPOTrainer, with its rollouts, weight sync and log-probs through Lockstep."""

import collections
import functools
from typing import Any

import torch
from torch import Tensor

from lockstep import Client, GenerateOptions, _ranks
from lockstep._daemons import Daemons
from lockstep._requests import derived_seed
from lockstep.mismatch import MismatchError
from lockstep.torch import align, token_logprobs
from lockstep.torch._logprobs import logprob_temperature
from lockstep.torch._trl_check import Comparison, compare, sampled_mask
from lockstep.torch._trl_resume import ReproducibleTrainer

__all__ = ["GRPOTrainer", "MismatchError"]


class GRPOTrainer(ReproducibleTrainer):
    """Takes TRL's arguments and a `client`. It runs in one process, or under DDP.

    Every token that it trains on is compared with the rollout under the weights that sampled it. If
    a bit differs on any rank, all raise MismatchError before the optimizer steps, unless
    `allow_mismatch` is set. A daemon that goes away has `daemon_timeout` seconds to come back.
    """

    def __init__(
        self,
        *args: Any,
        client: Client,
        allow_mismatch: bool = False,
        daemon_timeout: float = 240,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        unsupported = {
            "use_vllm": self.use_vllm,
            "rollout_func": self.rollout_func,
            "generation_kwargs": self.args.generation_kwargs,
            "cast_lm_head_to_fp32 (see --lm-head-fp32)": self.args.cast_lm_head_to_fp32,
            "FSDP": self.is_fsdp_enabled,
            "DeepSpeed": self.is_deepspeed_enabled,
        }
        if used := [name for name, value in unsupported.items() if value]:
            raise ValueError(f"Lockstep's GRPOTrainer does not support {', '.join(used)}")
        if self.repetition_penalty != 1 and not allow_mismatch:
            raise ValueError(
                f"repetition_penalty is {self.repetition_penalty}, so tokens would be sampled from "
                "another distribution than the one that is trained; set it to 1, or pass "
                "allow_mismatch=True"
            )
        self.client = client
        self.allow_mismatch = allow_mismatch
        self._daemons = Daemons(
            client, self.args.process_index, lambda: self.model.state_dict(), daemon_timeout
        )
        self._published: int | None = None  # the step whose weights the daemons have
        self._best_step: int | None = None  # set while the model holds a best checkpoint
        self._turns: collections.Counter[str] = collections.Counter()  # by mode, in this step
        self._in_tool_loop = False
        self._latest: Tensor | None = None
        self._compared: dict[str, Comparison] = {}  # by mode, since the last log
        self._trained_tokens: collections.Counter[str] = collections.Counter()  # likewise
        for model in filter(None, [self.model, self.ref_model]):
            del model.forward  # TRL's fused head computes its own log-probs.
            _ranks.together(functools.partial(align, model, client))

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

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        metrics = self._metrics[self._mode]
        compared = self._compared.pop(self._mode, Comparison())
        if compared.tokens:
            metrics["lockstep/equal_bits"] = [1 - compared.differing / compared.tokens]
            metrics["lockstep/k3_kl"] = [compared.k3_kl / compared.tokens]
        if self._mode == "train" and (total := self._trained_tokens.total()):
            metrics["lockstep/stale_tokens"] = [self._trained_tokens["stale"] / total]
            self._trained_tokens.clear()
        super().log(logs, start_time)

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

    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any, **__: Any) -> Any:
        sample = functools.partial(self._sample, prompt_ids)
        if self._in_tool_loop:  # Ranks take different numbers of these turns.
            return sample()
        self._publish()
        return _ranks.together(sample)

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._in_tool_loop = True
        try:
            return _ranks.together(functools.partial(super()._tool_call_loop, *args, **kwargs))
        finally:
            self._in_tool_loop = False

    def _sample(self, prompt_ids: list[list[int]]) -> Any:
        """Token ids, their log-probs, and TRL's sampling_mask."""
        key = self.args.seed, self.state.global_step, self.args.process_index
        seed = derived_seed(*key, self._mode, self._turns[self._mode])
        self._turns[self._mode] += 1
        options: GenerateOptions = {
            "seed": seed,
            "max_tokens": self.max_completion_length,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "stop_token_ids": self.eos_token_ids,
            "ignore_eos": True,  # TRL's list decides.
            "logprobs_mode": "processed",
        }
        # TRL repeats each prompt, and the prefix cache computes it once.
        samples = self._daemons.sample(prompt_ids, options)
        kept = [each.kept_token_ids or [] for each in samples]
        truncated = any(len(ids) for sets in kept for ids in sets)
        logprobs = [each.logprobs.tolist() for each in samples]
        return [each.token_ids for each in samples], logprobs, kept if truncated else None

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        sampling_mask: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        logprobs, entropies, aux_losses = [], [], []
        size = batch_size or len(input_ids)
        for start in range(0, len(input_ids), size):
            rows = slice(start, start + size)
            ids = input_ids[rows]
            out = model(
                input_ids=ids,
                attention_mask=attention_mask[rows],
                logits_to_keep=logits_to_keep + 1,
                output_router_logits=compute_aux_loss,
            )
            logits, completions = out.logits[:, :-1], ids[:, -logits_to_keep:]
            kept = None if sampling_mask is None else sampling_mask[rows]
            logprobs.append(token_logprobs(logits, completions, self.temperature, kept=kept))
            if compute_entropy:
                entropies += [self._entropy(each) for each in logits]
            if compute_aux_loss:
                aux_losses.append(torch.as_tensor(out.aux_loss or 0.0, device=ids.device))
        self._latest = (joined := torch.cat(logprobs)).detach()
        return (
            joined,
            torch.stack(entropies) if compute_entropy else None,
            torch.stack(aux_losses).mean() if compute_aux_loss else None,
        )

    def _entropy(self, logits: Tensor) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._entropy_bonus_enabled):
            logprobs = (logits.float() / logprob_temperature(self.temperature)).log_softmax(1)
            return -(logprobs.exp() * logprobs).sum(1)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        samples = len(batch["prompt_ids"])
        batch["rollout_step"] = torch.full([samples], self.state.global_step)
        batch["rollout_index"] = torch.arange(samples)
        # TRL computes these at once if, and only if, it may step before it has used every sample.
        if "old_per_token_logps" in batch:
            self._check(batch, batch["old_per_token_logps"])
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)  # type: ignore[no-untyped-call]
        assert self._latest is not None
        stale = bool(inputs["rollout_step"][0] != self.state.global_step)
        # The pass that carries the gradient is checked too, for as long as the weights allow.
        if not stale or "old_per_token_logps" not in inputs:
            self._check(inputs, self._latest)
        if self._mode == "train":
            tokens = sum(_ranks.gather(int(sampled_mask(inputs).sum())))
            self._trained_tokens["stale" if stale else "fresh"] += tokens
        return loss

    def _check(self, batch: dict[str, Any], logprobs: Tensor) -> None:
        comparison = compare(batch, logprobs, self.args.process_index)
        if not self.allow_mismatch:
            comparison.require_equal()
        self._compared[self._mode] = self._compared.get(self._mode, Comparison()) + comparison
