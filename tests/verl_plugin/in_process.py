"""One worker, one replica and verl's agent loops in this process, with real daemons.

Starting Ray takes minutes on two cores. So calls between actors go to another thread here, and
TransferQueue is a dict. Everything else is verl's own or the plug-in's.
"""

import asyncio
import contextlib
import inspect
import threading
import types
from pathlib import Path
from unittest import mock

import hydra
import ray
import torch
import transfer_queue
import verl
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.router import GlobalRequestLoadBalancer
from verl.workers.utils.padding import response_from_nested

from lockstep.verl import AgentLoopManager, _options
from lockstep.verl._agent_loops import AgentLoopWorker, ServerClient
from lockstep.verl._server import Server
from lockstep.verl._worker import AlignedWorker

# One token, so that a random model calls the tool.
TOOL_CALL = '<tool_call>{"name": "seven", "arguments": {}}</tool_call>'
TOOLS = Path(__file__).with_name("tools.py")
ROLLOUT = "actor_rollout_ref.rollout"
KWARGS = f"+{ROLLOUT}.engine_kwargs.lockstep"

_LOOP = asyncio.new_event_loop()
threading.Thread(target=_LOOP.run_forever, daemon=True).start()


def compose(model, *overrides):
    ours = [
        "trainer.v1.trainer_mode=lockstep_sync",
        f"actor_rollout_ref.model.path={model}",
        "actor_rollout_ref.actor.strategy=fsdp2",
        "actor_rollout_ref.actor.use_dynamic_bsz=true",
        "actor_rollout_ref.actor.use_kl_loss=true",
        "actor_rollout_ref.actor.optim.lr=1e-2",
        f"{ROLLOUT}.name=lockstep",
        f"{ROLLOUT}.tensor_model_parallel_size=1",
        f"{ROLLOUT}.n=4",
        f"{KWARGS}.num_kv_blocks=256",
        f"{KWARGS}.threads=1",
        "data.max_prompt_length=16",
        "data.max_response_length=24",
    ]
    folder = Path(verl.__file__).parent / "trainer/config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("ppo_trainer", [*ours, *overrides])


class Reference:
    """Stands for Ray's ObjectRef."""

    def __init__(self, coroutine):
        self._future = asyncio.run_coroutine_threadsafe(coroutine, _LOOP)

    def get(self):
        return self._future.result(120)

    def __await__(self):
        return asyncio.wrap_future(self._future).__await__()


class Handle:
    """Stands for Ray's ActorHandle."""

    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            result = getattr(self.actor, name)(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return types.SimpleNamespace(remote=lambda *a, **k: Reference(call(*a, **k)))


@contextlib.contextmanager
def serving(config, **placement):
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    server = Handle(Server(rollout, config.actor_rollout_ref.model))
    server.start.remote({"device": "cpu", **placement}, {}).get()
    try:
        server.connect.remote().get()
        yield server
    finally:
        server.stop.remote().get()


class Run:
    """Makes the calls of verl's trainer, in its order."""

    def __init__(self, config, stack, client=ServerClient, **placement):
        _options.check(config)
        self.config, self.step, self._stored = config, 0, {}
        self.worker = AlignedWorker(config.actor_rollout_ref, "actor_rollout_ref")
        self.worker.init_model()
        self.model = self.worker.actor.engine.module
        self.server = stack.enter_context(serving(config, **placement))
        for owner, name, stand_in in [
            (ray, "get_actor", lambda _: self.server),
            (ray, "get", lambda each: each if isinstance(each, list) else each.get()),
            (transfer_queue, "init", lambda: None),
            (transfer_queue, "async_kv_put", self._note_status),
            (transfer_queue, "async_kv_batch_put", self._store),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        self.client = client(config, Handle(GlobalRequestLoadBalancer({"0": self.server})))
        self.loops = AgentLoopWorker(config, self.client)
        self.restart_manager()
        self.sleep()
        self.update()

    def restart_manager(self):
        self.manager = AgentLoopManager(self.config, self.client)
        self.manager.agent_loop_workers = [Handle(self.loops)]

    def sleep(self):
        self.server.sleep.remote().get()

    def update(self):
        asyncio.run(self.worker.update_weights(global_steps=self.step))
        self.step += 1

    def submit(self, digits="11", validate=False, **fields):
        rows = {
            "uid": [f"p{i}" for i in range(len(digits))],
            "index": [0] * len(digits),
            "raw_prompt": [[{"role": "user", "content": digit}] for digit in digits],
            **{name: [value] * len(digits) for name, value in fields.items()},
        }
        shared = {"global_steps": self.step} | ({"validate": True} if validate else {})
        self._stored, self._unfinished = {}, threading.Semaphore(0)
        self._prompts, self._failed = len(digits), False
        self.manager.generate_sequences(tensordict_utils.get_tensordict(rows, shared))

    def collect(self):
        for _ in range(self._prompts):
            assert self._unfinished.acquire(timeout=120)
        assert not self._failed
        rows = [self._stored[key] for key in sorted(self._stored)]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        for name, values in columns.items():
            if isinstance(values[0], torch.Tensor):
                columns[name] = torch.nested.as_nested_tensor(values, layout=torch.jagged)
        temperature = self.config.actor_rollout_ref.rollout.temperature
        return tensordict_utils.get_tensordict(columns, {"temperature": temperature})

    def sample(self, *args, **kwargs):
        self.submit(*args, **kwargs)
        return self.collect()

    def logprobs(self, batch, of="actor"):
        """Of the responses. `of` may also be "ref", or "base" for the actor without its adapter."""
        batch = batch.clone(recurse=False)
        tensordict_utils.assign_non_tensor(batch, compute_loss=False, no_lora_adapter=of == "base")
        compute = self.worker.compute_ref_log_prob if of == "ref" else self.worker.compute_log_prob
        return response_from_nested(compute(batch)["log_probs"], batch["response_mask"])

    def train(self, batch, mini_batches=1, reference="ref"):
        """Returns the step's metrics."""
        self.sleep()
        batch["ref_log_prob"] = self.logprobs(batch, reference)
        batch["old_log_probs"] = self.logprobs(batch)
        batch["advantages"] = torch.nested.as_nested_tensor(
            [(tokens == 2).float() - 0.1 for tokens in batch["responses"].unbind()],
            layout=torch.jagged,
        )
        size, batch = len(batch) // mini_batches, batch.clone(recurse=False)
        tensordict_utils.assign_non_tensor(
            batch, mini_batch_size=size, global_batch_size=size, calculate_entropy=True
        )
        self.worker.update_actor(batch)
        self.update()
        return self.worker.take_lockstep_metrics()

    def served(self):
        return self.server.info.remote().get()

    async def _note_status(self, key, partition_id, tag):
        self._failed |= tag["status"] == "failure"
        if tag["status"] != "running":
            self._unfinished.release()

    async def _store(self, keys, fields, partition_id, tags=None):
        for name, values in fields.items():
            values = values.unbind() if isinstance(values, torch.Tensor) else values.tolist()
            for key, value in zip(keys, values, strict=True):
                self._stored.setdefault(key, {})[name] = value
