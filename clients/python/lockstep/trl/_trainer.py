"""The trainer: its aligned models, its log-probs, and their comparison with the rollout's."""

import collections
import functools
import inspect
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from trl.trainer import grpo_trainer, utils

from lockstep import Client, _ranks
from lockstep.torch import align, sequence_logprobs, update_weights
from lockstep.torch._comparison import Comparison
from lockstep.torch._kept import IGNORED
from lockstep.torch._served import reshard
from lockstep.torch.layers.binding import binding_of
from lockstep.trl import _fsdp, _options
from lockstep.trl._checkpoints import ReproducibleTrainer
from lockstep.trl._comparison import CAUSES, compare, sampled_mask
from lockstep.trl._daemons import Daemons
from lockstep.trl._rollouts import RolloutTrainer


class GRPOTrainer(RolloutTrainer, ReproducibleTrainer):
    """Takes TRL's arguments and a `client`. It runs in one process, under DDP or under FSDP2.

    Every token that it trains on is compared with the rollout under the weights that sampled it. If
    a bit differs on any rank, all raise MismatchError before the optimizer steps, unless
    `allow_mismatch` is set. A daemon that is away has `daemon_timeout` seconds to come back.
    `arithmetic` goes to `align`. An option that would have no effect is refused.
    """

    def __init__(
        self,
        *args: Any,
        client: Client,
        allow_mismatch: bool = False,
        daemon_timeout: float = 240,
        arithmetic: str | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = inspect.signature(grpo_trainer.GRPOTrainer).bind(*args, **kwargs).arguments
        config = arguments.get("args")
        _options.check(config, arguments, allow_mismatch)
        self.client = client
        self.allow_mismatch, self._arithmetic = allow_mismatch, arithmetic
        daemons = Daemons(client, self._send_weights, daemon_timeout)
        self._server = daemons.info()
        if config is not None and _options.stop_strings(config) and not self._server.has_tokenizer:
            raise ValueError("stop strings need a tokenizer in the folder of the daemon's --model")

        with (
            # TRL gives each model a head with its own arithmetic, and then shards or wraps it.
            mock.patch.object(grpo_trainer, "add_fused_lm_head", self._adopt),
            # It would load a processor, and not a tokenizer, for a model with a vision tower.
            mock.patch.object(grpo_trainer, "model_accepts_images", return_value=False),
            mock.patch.object(grpo_trainer, "create_model_from_path", self._load),
        ):
            super().__init__(*args, **kwargs)
        self._start_rollouts(daemons, self._server)
        self._latest: Tensor | None = None
        self._compared: dict[str, Comparison] = {}  # by mode, since the last log
        self._trained_tokens: collections.Counter[str] = collections.Counter()  # likewise

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled:  # TRL would spread the reference model over the host's GPUs.
            self.args.model_init_kwargs = (self.args.model_init_kwargs or {}) | {"device_map": None}
        elif _fsdp.is_requested(self.args):
            raise ValueError(
                "FSDP is asked for, but accelerate would run without it: it shards only on GPUs, "
                "in processes that `accelerate launch` or torchrun has started"
            )

    def _load(self, path: str, **options: Any) -> Any:
        """The reference model has a vision tower only if the policy has, since TRL pairs them."""
        policy = getattr(self, "model", None)
        if policy is not None and policy.config.get_text_config() is policy.config:
            options.setdefault("architecture", AutoModelForCausalLM)
        return utils.create_model_from_path(path, **options)

    def _adopt(self, inner: Any, **_: Any) -> None:
        """Aligns and shards the reference model, or the policy of which `inner` is the base."""
        model: Any = inner if inner is self.ref_model else self.model
        if self.is_fsdp_enabled:
            _fsdp.complete_loading(model, self.accelerator)
        _ranks.together(functools.partial(align, model, self._server, arithmetic=self._arithmetic))
        if self.is_fsdp_enabled:
            dtype = self._server.precision.dtype
            _fsdp.shard(model, self.accelerator, dtype, trained=model is self.model)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        binding_of(self.model, "GRPOTrainer").freeze()  # before DDP and the optimizer see it
        return super().train(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        binding_of(self.model, "GRPOTrainer").freeze()

    def _send_weights(self, version: str, senders: set[int]) -> str:
        if not self.is_fsdp_enabled and _ranks.own() not in senders:
            return ""
        return update_weights(self.model, self.client, version, senders=senders).hash

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        metrics = self._metrics[self._mode]
        compared = self._compared.pop(self._mode, Comparison())
        metrics.update({name: [value] for name, value in compared.metrics().items()})
        if self._mode == "train" and (total := self._trained_tokens.total()):
            metrics["lockstep/stale_tokens"] = [self._trained_tokens["stale"] / total]
            self._trained_tokens.clear()
        super().log(logs, start_time)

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
        size = batch_size or len(input_ids)
        labels = input_ids.masked_fill(attention_mask == 0, IGNORED)
        results = [
            sequence_logprobs(
                model,
                input_ids[rows],
                attention_mask[rows],
                self.temperature,
                labels=labels[rows],
                kept=None if sampling_mask is None else sampling_mask[rows],
                logits_to_keep=logits_to_keep,
                return_entropy=compute_entropy,
                return_aux_loss=compute_aux_loss,
            )
            for rows in (slice(start, start + size) for start in range(0, len(input_ids), size))
        ]
        if not torch.is_grad_enabled():
            reshard(model)  # Optimizers, adapters and the reference's updates expect the shards.
        several = compute_entropy or compute_aux_loss
        logprobs, *others = zip(*results, strict=True) if several else [tuple(results)]
        self._latest = (joined := torch.cat(logprobs)).detach()
        aux_loss = None
        if compute_aux_loss:
            zero = joined.new_zeros(())  # for the families that balance their experts with a bias
            aux_loss = torch.stack([zero if each is None else each for each in others[-1]]).mean()
        return joined, torch.cat(others[0]) if compute_entropy else None, aux_loss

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
            comparison.require_equal(self.model, self.client, CAUSES)
        self._compared[self._mode] = self._compared.get(self._mode, Comparison()) + comparison
