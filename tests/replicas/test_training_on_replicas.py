"""The trainer's side takes a client of replicas."""

import sys
from unittest import mock

import lockstep
from lockstep import _updates, check
from lockstep.torch import align, first_difference, update_weights, weight_hash
from tests.e2e.calls import PROMPT
from tests.python.equality import load
from tests.python.trl_runs import (
    EQUAL_BITS,
    after_step,
    assert_same_weights,
    logged,
    make_trainer,
    write_model,
)
from tests.replicas.fleet import states


def test_a_model_sends_what_has_changed_and_everything_if_a_replica_is_behind(fleet, old):
    replicas = fleet()
    client = replicas.client()
    model = align(load(old), client)

    def step():
        model.model.norm.weight.data += 1
        with mock.patch.object(_updates, "update", wraps=_updates.update) as update:
            weights = update_weights(model, client)
        assert {each.weight_hash for each in client.replicas()} == {weights.hash}
        assert weights.hash == weight_hash(model, lockstep.Precision())
        return len(update.call_args.args[1].infos)

    everything = step()
    assert step() == 1 < everything
    replicas.restart(0)
    assert first_difference(model, client, PROMPT) is None
    assert (step(), step()) == (everything, 1)


def test_check_takes_several_servers(fleet, checkpoint, monkeypatch):
    folder = checkpoint("qwen3_moe", cuda_sizes=True)
    replicas = fleet(folder=folder)
    servers = [f"--server={each.address}" for each in replicas.daemons]
    monkeypatch.setattr(sys, "argv", ["check", f"--model={folder}", "--max-tokens=4", *servers])
    assert check.main() == 0
    assert min(replicas.tokens()) > 0


def test_trl_trains_to_the_same_weights_while_replicas_die_and_return(fleet, tmp_path):
    folder = write_model(tmp_path / "model")
    replicas = fleet(folder=folder)
    unbroken = make_trainer(folder, replicas.alone(0), tmp_path)
    unbroken.train()

    client = replicas.client()
    trainer = make_trainer(folder, client, tmp_path)
    after_step(trainer, 1, lambda: replicas.kill(0))
    after_step(trainer, 2, lambda: replicas.restart(0))
    after_step(trainer, 3, lambda: replicas.restart(1))
    trainer.train()
    assert logged(trainer, EQUAL_BITS) == [1] * 4
    assert_same_weights(trainer, unbroken)
    assert states(client) == ["serving"] * 2
