"""What TRL's GRPOTrainer lacks to save every model, and to resume a run in every bit."""

import contextlib
import functools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import is_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import StateDictType
from transformers.trainer import FSDP_MODEL_NAME
from transformers.utils.hub import cached_file
from trl.trainer.grpo_trainer import GRPOTrainer

from lockstep import _ranks, _tensors

_REFERENCE_FILE = "ref_model.pth"
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)


class ReproducibleTrainer(GRPOTrainer):
    """Neither resuming nor evaluating changes what it trains on."""

    args: Any
    model: Any
    _buffered_inputs: Any
    _epoch = _epoch_start = 0  # the current epoch, and the step at which it began

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._step, self._buffered_inputs = 0, None  # An earlier call's rollouts are stale.
        self._train_sampler: Any = None
        return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # A data loader advances torch's generator, which also shuffles training's rollouts.
        with _random_state_restored(self.accelerator.device):
            return super().evaluation_loop(*args, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self._train_sampler = super()._get_train_sampler(*args, **kwargs)
        return self._train_sampler

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, all_epochs: int, checkpoint: Any, trial: Any
    ) -> tuple[int, int]:
        epochs, batches = super()._init_training_state(
            max_steps, steps_per_epoch, all_epochs, checkpoint, trial
        )
        if self.args.device.type == "cpu":
            # Under DDP it is "cpu:0", to which torch.load restores neither rollouts nor optimizer.
            self.args._setup_devices = torch.device("cpu")
        if checkpoint is not None and (state := self._saved_state(checkpoint)):
            self._step, self._buffered_inputs = state["step"], state["rollouts"]
            if self._train_sampler is None:  # Trainer takes an iterable dataset for one epoch.
                epochs, batches = state["epoch"], state["batches"]
        # TRL's sampler shuffles each epoch from where the one before left its generator.
        for _ in range(epochs if self._train_sampler is not None else 0):
            next(iter(self._train_sampler), None)
        return epochs, batches

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        self._epoch = kwargs["epoch"]
        resumed = self._epoch == kwargs["epochs_trained"]
        skipped = kwargs["steps_trained_in_current_epoch"] if resumed else 0
        self._epoch_start = (
            self.state.global_step - skipped // self.args.gradient_accumulation_steps
        )
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # A checkpoint holds FSDP's shards. Asked for the model, Trainer would write nothing.
        if self._saves_shards and not _internal_call:
            state_dict = self.accelerator.get_state_dict(self.model)
            if self.args.should_save:
                self._save(output_dir, state_dict=state_dict)
        super().save_model(output_dir, _internal_call)

    @property
    def _saves_shards(self) -> bool:
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        return plugin is not None and plugin.state_dict_type == StateDictType.SHARDED_STATE_DICT

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # Resuming is a plain load_state_dict, which would drop experts saved under hub names.
        model = self.accelerator.unwrap_model(self.model)
        model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)
        try:
            super()._save(output_dir, state_dict)
        finally:
            del model.save_pretrained
        if model.config.get_text_config() is not model.config:
            _copy_processor(model.config, output_dir or self.args.output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_fsdp_enabled:  # One rank alone would fail to read it, and the others would wait.
            name = FSDP_MODEL_NAME + ("_0" if self._saves_shards else ".bin")
            if not _ranks.gather(Path(resume_from_checkpoint, name).exists())[0]:
                raise ValueError(
                    f"{resume_from_checkpoint} has no {name}, so FSDP did not save it with this "
                    "state_dict_type. Resume as it was saved, or pass it as the model of a new run"
                )
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        # If there are adapters in subfolders, such as TRL's "ref", Trainer loads only those.
        has_default = Path(resume_from_checkpoint, "adapter_config.json").exists()
        if has_default and is_peft_model(self.model) and not self.is_fsdp_enabled:
            trainable = self.model.active_adapter == "default"
            self.model.load_adapter(resume_from_checkpoint, "default", is_trainable=trainable)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if dropped := sorted(load_result.unexpected_keys):
            raise ValueError(
                f"the checkpoint has {dropped[0]}, which the model has not, so resuming would drop "
                "what was trained. If another trainer saved it, load it with from_pretrained, and "
                "write it back with save_pretrained(checkpoint, save_original_format=False)"
            )
        super()._issue_warnings_after_load(load_result)

    def _save_rng_state(self, output_dir: str) -> None:
        """This is the one part of saving a checkpoint in which every rank writes."""
        super()._save_rng_state(output_dir)
        # Earlier weights sampled the rollouts that are still in use, so they cannot be made again.
        in_use = self._step % (self.args.steps_per_generation * self.num_iterations) != 0
        rollouts = self._buffered_inputs if in_use else []
        steps = self.state.global_step - self._epoch_start
        state = {
            "batching": self._batching(),
            "step": self._step,
            "rollouts": rollouts,
            "epoch": self._epoch,
            "batches": steps * self.args.gradient_accumulation_steps,
        }
        torch.save(state, self._rollouts_file(output_dir))
        if self.args.sync_ref_model:
            self._save_reference(Path(output_dir, _REFERENCE_FILE))

    def _save_reference(self, path: Path) -> None:
        weights = {}
        for name, tensor in self._reference().state_dict().items():
            whole = _tensors.whole(tensor)  # Every rank takes part in the gather.
            if self.args.should_save:
                weights[name] = whole.cpu()
        if self.args.should_save:
            torch.save(weights, path)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[no-untyped-call]
        if checkpoint is None or not self.args.sync_ref_model:
            return
        if weights := _load(Path(checkpoint, _REFERENCE_FILE), "cpu", mmap=True):
            options = StateDictOptions(full_state_dict=True)
            set_model_state_dict(self._reference(), weights, options=options)

    def _saved_state(self, checkpoint: str) -> Any:
        """With None TRL samples afresh, which all ranks must do together."""
        state = _load(self._rollouts_file(checkpoint), self.args.device)
        fits = state is not None and state["batching"] == self._batching()
        return state if all(_ranks.gather(fits)) and not self.args.ignore_data_skip else None

    def _reference(self) -> Any:
        return self.accelerator.unwrap_model(self.ref_model)

    def _rollouts_file(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"rollouts_{self.args.process_index}.pth")

    def _batching(self) -> list[Any]:
        """The settings without which saved rollouts mean something else."""
        args = self.args
        return [
            args.world_size,
            args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            args.steps_per_generation,
            args.num_iterations,
            args.temperature,
            args.beta != 0,
        ]


def _copy_processor(config: Any, folder: str) -> None:
    """A folder with a vision tower needs these files, and the trainer has only a tokenizer."""
    revision = getattr(config, "_commit_hash", None)
    for name in _PROCESSOR_FILES if config.name_or_path else ():
        try:
            found = cached_file(config.name_or_path, name, revision=revision)
        except OSError:  # No release has them all.
            continue
        Path(folder, name).write_bytes(Path(str(found)).read_bytes())


def _load(path: Path, device: torch.device | str, mmap: bool = False) -> Any:
    """None for a checkpoint of an earlier release, or of TRL's own trainer."""
    return torch.load(path, device, weights_only=True, mmap=mmap) if path.exists() else None


@contextlib.contextmanager
def _random_state_restored(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
