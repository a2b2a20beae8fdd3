#!/usr/bin/env bash
# Trains a tiny MoE model with verl's own GRPO entry point, on a CPU, with two Lockstep replicas.
#
#   clients/python/examples/verl/run.sh [OVERRIDE...]    such as trainer.total_training_steps=60
#
# It works in a temporary folder, or in WORK_DIR, which it keeps.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../../../.." && pwd)
"$here/install.sh"
build=$(realpath "${LOCKSTEP_BUILD_DIR:-$root/build}")
python=$root/.venv/verl/bin/python

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
work=$(realpath -m "${WORK_DIR:-$scratch}")
mkdir -p "$work"
cd "$work"

export PATH=$build/bin:$PATH PYTHONPATH=$build/python:$here${PYTHONPATH:+:$PYTHONPATH}
unset PYTHONDONTWRITEBYTECODE # Each of Ray's processes would compile verl again.
export OMP_NUM_THREADS=1 TQ_NUM_THREADS=1 HF_HUB_OFFLINE=1
[[ -e model ]] || "$python" -m task

# Ray gets a cluster of its own, on loopback, and reports nothing. Even so it would ask the clouds'
# metadata services where it runs, unless this file in the home folder says.
export RAY_ADDRESS=local RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_USAGE_STATS_ENABLED=0
export HOME=$scratch RAY_TMPDIR=$scratch
echo 'provider: {type: local}' >"$HOME/ray_bootstrap_config.yaml"

# On GPUs, leave out cpu_platform and its two variables, and the options under "for a CPU".
export VERL_USE_EXTERNAL_MODULES=cpu_platform,lockstep.verl
export VERL_PLATFORM=cpu CPU_PLATFORM_STORE=$scratch/store

options=(
  # Lockstep
  trainer.v1.trainer_mode=lockstep_sync
  actor_rollout_ref.rollout.name=lockstep
  actor_rollout_ref.actor.strategy=fsdp2
  # Two workers, and a replica on each
  trainer.n_gpus_per_node=2
  actor_rollout_ref.rollout.tensor_model_parallel_size=1
  # The task
  actor_rollout_ref.model.path="'$work/model'"
  data.train_files="'$work/train.parquet'"
  data.val_files="'$work/validation.parquet'"
  data.max_prompt_length=16
  data.max_response_length=4
  reward.custom_reward_function.path="'$here/task.py'"
  # GRPO
  algorithm.adv_estimator=grpo
  data.train_batch_size=16
  actor_rollout_ref.rollout.n=8
  actor_rollout_ref.actor.ppo_mini_batch_size=16
  actor_rollout_ref.actor.use_dynamic_bsz=true
  actor_rollout_ref.actor.use_kl_loss=true
  actor_rollout_ref.actor.entropy_coeff=0.05
  actor_rollout_ref.actor.optim.lr=2e-3
  trainer.total_training_steps=3
  trainer.val_before_train=false
  'trainer.logger=[console]'
  # For a CPU: the GPUs and most of the cores are only names for Ray to place workers by.
  trainer.device=cpu
  +ray_kwargs.ray_init.num_gpus=2
  ray_kwargs.ray_init.num_cpus=10
  +ray_kwargs.ray_init.include_dashboard=false
  +ray_kwargs.ray_init.object_store_memory=200000000
  +actor_rollout_ref.rollout.engine_kwargs.lockstep.threads=1
  +actor_rollout_ref.rollout.engine_kwargs.lockstep.num_kv_blocks=1024
  actor_rollout_ref.rollout.agent.num_workers=1
  reward.num_workers=1
  transfer_queue.backend.SimpleStorage.num_data_storage_units=1
  data.dataloader_num_workers=0
)
"$python" -m verl.trainer.main_ppo "${options[@]}" "$@"
