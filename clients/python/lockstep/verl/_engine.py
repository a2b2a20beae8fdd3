"""verl's FSDP2 engine with an aligned model, which checks its log-probs against the rollout's."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor, nn
from verl.utils.device import get_device_id
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine.utils import detach_tree

from lockstep import _ranks
from lockstep._results import ServerInfo
from lockstep.torch import align, fully_shard, sequence_logprobs
from lockstep.torch._agreement import numerics_difference
from lockstep.torch._comparison import Comparison
from lockstep.torch._mxfp4 import dequantize_on_load
from lockstep.torch._plan import DTYPES, arithmetic_difference
from lockstep.torch._served import reshard
from lockstep.torch.layers.binding import binding_of
from lockstep.verl import _batches
from lockstep.verl._options import NAME, Options


@EngineRegistry.register("language_model", "fsdp2", device=["cuda", "cpu"], vendor=NAME)
class AlignedEngine(transformer_impl.FSDPEngineWithLMHead):  # type: ignore[misc]
    """For the actor and for the reference model. Its worker sets `options` and `on_mismatch`."""

    options: Options
    on_mismatch: Callable[[Comparison], None]  # Every rank calls it, before the optimizer steps.
    served_step: int | None = None  # what the daemons call these weights, while they have them

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_policy = not self.engine_config.forward_only
        self._own = self._compared = Comparison()  # in this rank's batch, and in all of the step's
        self._trained_tokens: collections.Counter[str] = collections.Counter()

    def _build_module(self) -> Any:
        # An aligned model calls neither flash-attn, which is verl's default, nor verl's patches.
        self.model_config.hf_config._attn_implementation = "eager"
        dequantize_on_load(self.model_config.hf_config)
        with mock.patch.object(transformer_impl, "apply_monkey_patch"):
            return super()._build_module()

    def _build_lora_module(self, module: nn.Module) -> Any:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.engine_config.seed)  # So a run repeats.
            return super()._build_lora_module(module)

    def _build_fsdp_module(self, module: nn.Module) -> Any:
        precision = dataclasses.asdict(self.options.precision)
        arithmetic = self.options.arithmetic
        _ranks.together(functools.partial(align, module, arithmetic=arithmetic, **precision))
        with mock.patch.object(transformer_impl, "apply_fsdp2", self._shard):
            module = super()._build_fsdp_module(module)
        if self._is_lora:
            # FSDP takes its gradients' types from what trains in the first pass. That may be the
            # reference's, in which nothing does.
            with torch.no_grad():
                module(input_ids=torch.zeros(1, 1, dtype=torch.long, device=get_device_id()))
            reshard(module)
        return module

    def _shard(self, module: nn.Module, options: dict[str, Any], _config: Any) -> None:
        """verl's own groups would downcast what the daemon keeps in fp32."""
        policy = options["mp_policy"]
        if self.options.precision.dtype == "float32":  # Gathering in bf16 would lose its weights.
            policy = dataclasses.replace(policy, param_dtype=None)
        fully_shard(module, **options | {"mp_policy": policy})

    def require_agreement(self, server: ServerInfo) -> None:
        """The checks that align makes with a client. The daemons start after it has run."""
        plan, dtype = binding_of(self.module, NAME).plan, DTYPES[self.options.precision.dtype]
        device = torch.device(get_device_id())
        if problem := numerics_difference(plan, server) or arithmetic_difference(
            server.arithmetic, device, dtype, plan.chosen_arithmetic
        ):
            raise ValueError(problem)

    def get_per_tensor_param(self, **_: Any) -> tuple[Self, None]:
        """In place of the tensors the adapter gets this engine, and gathers those that changed."""
        return self, None

    def optimizer_step(self) -> Any:
        self.served_step = None
        return super().optimizer_step()

    @contextlib.contextmanager
    def disable_adapter(self) -> Iterator[None]:
        with super().disable_adapter(), mock.patch.object(self, "_is_policy", False):
            yield

    def forward_backward_batch(
        self, data: Any, loss_function: Any, forward_only: bool = False
    ) -> Any:
        self._own = Comparison()
        output = super().forward_backward_batch(data, loss_function, forward_only)
        if forward_only:
            reshard(self.module)  # Optimizers, adapters and checkpoints expect the shards.
        comparison = sum(_ranks.gather(self._own), Comparison())
        self._compared += comparison
        if comparison.differing and not self.options.allow_mismatch:
            self.on_mismatch(comparison)
        return output

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        samples = _batches.samples_of(micro_batch)
        micro_batch = micro_batch.to(get_device_id())
        entropy = get_non_tensor_data(micro_batch, "calculate_entropy", False)
        outputs = self._score(samples, micro_batch["temperature"], entropy)
        if self._is_policy:
            self._own += _batches.compare(samples, outputs["log_probs"], self.served_step)
        for sample in () if forward_only else samples:
            self._trained_tokens["all"] += int(sample.trained.sum())
            self._trained_tokens["stale"] += int(sample.stale(self.served_step).sum())

        offsets = micro_batch["input_ids"].offsets()
        outputs = {
            k: torch.nested.nested_tensor_from_jagged(v, offsets) for k, v in outputs.items()
        }
        loss, metrics = torch.ones(()), {}
        if loss_function is not None:
            group = self.get_data_parallel_group()
            loss, metrics = loss_function(model_output=outputs, data=micro_batch, dp_group=group)
        return loss, {"model_output": detach_tree(outputs), "loss": loss.item(), "metrics": metrics}

    def _score(
        self, samples: list[_batches.Sample], temperature: float, entropy: bool
    ) -> dict[str, Tensor]:
        """For each token's successor, as verl wants them. Those not trained on get 0."""
        inputs: Any = {k: v.to(get_device_id()) for k, v in _batches.packed(samples).items()}
        result = sequence_logprobs(
            self.module, temperature=temperature, return_entropy=entropy, **inputs
        )
        pairs = zip(("log_probs", "entropy"), result if entropy else [result], strict=False)
        return {name: nn.functional.pad(values[0], (0, 1)) for name, values in pairs}

    def take_metrics(self) -> dict[str, float]:
        """Over all ranks, since the last call. Every rank must make it."""
        metrics = self._compared.metrics()
        tokens = sum(_ranks.gather(self._trained_tokens), collections.Counter[str]())
        if tokens["all"]:
            metrics["lockstep/stale_tokens"] = tokens["stale"] / tokens["all"]
        self._compared = Comparison()
        self._trained_tokens.clear()
        return metrics
