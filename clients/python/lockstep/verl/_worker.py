"""verl's worker, with its engines told of the daemons' precision and of how to reach them."""

import os
from typing import Any

from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from lockstep.mismatch import MismatchError
from lockstep.torch._comparison import Comparison
from lockstep.verl._options import NAME, Options

_CAUSES = (
    "Likely causes: an agent loop that changes the temperature, adds a penalty or edits sampled "
    "tokens, a hook from model.external_lib, or a faulty GPU. "
    "+actor_rollout_ref.rollout.engine_kwargs.lockstep.allow_mismatch=true trains on."
)


class AlignedWorker(ActorRolloutRefWorker):  # type: ignore[misc]
    def actor_worker_cls(self, config: Any) -> Any:
        # verl picks the engine by this. A critic's has no such vendor, and stays verl's own.
        os.environ["VERL_ENGINE_VENDOR"] = NAME
        worker = TrainingWorker(config)
        worker.engine.options = Options.parse(self.config.rollout)
        worker.engine.on_mismatch = self._raise_mismatch
        return worker

    ref_worker_cls = actor_worker_cls

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)  # type: ignore[untyped-decorator]
    def take_lockstep_metrics(self) -> Any:
        return self.actor.engine.take_metrics()

    def _raise_mismatch(self, comparison: Comparison) -> None:
        model = self.actor.engine.module
        try:
            client, changed = self.rollout.prepare_trace(model)
        except Exception as error:  # The trainer may have left the daemon no memory.
            untraced = f"The daemon could not be woken to trace it: {error!r}."
            raise MismatchError(f"{comparison} {untraced} {_CAUSES}") from error
        comparison.require_equal(model, client, changed + _CAUSES)
