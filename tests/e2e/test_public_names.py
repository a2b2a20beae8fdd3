"""Every name that release 0.1 made public still exists. Other tests show what each does."""

import ctypes
import pkgutil
import re
import subprocess

import pytest

from tests.harness.daemon import BIN, BUILD, ROOT

DAEMON_FLAGS = """
    admin-key-file allow-control-without-admin-key aoa-apply aoa-config aoa-tp-degree
    api-key-file block-size collective-timeout-seconds dequantize device drain-seconds dry-run
    dtype dynamic-load-weight enable-prefix-caching enable-return-routed-experts enable-rl
    expert-parallel-size gpu-memory-utilization high-precision-norm host http-port lm-head-fp32
    load-format local-checkpoint-dir logprobs-mode master-addr master-port max-model-len
    max-num-batched-tokens max-num-seqs max-output-mb max-queued-seqs max-queued-tokens
    max-total-output-mb model moe-gate-fp32 nnodes node-rank num-cached-windows num-kv-blocks
    port rope-fp32 routed-experts-format served-model-name ssl-certfile ssl-keyfile
    swa-high-precision-norm threads tls-cert-file tls-key-file update-idle-seconds version
"""
CLIENT_FLAGS = {
    "": "api-key-file json server tls tls-ca-file version wait",
    "generate": """
        ignore-eos logprobs-mode max-tokens min-p min-tokens prompt prompt-token-ids
        repetition-penalty routed-experts samples seed stop stop-token-ids temperature token-ids
        top-k top-logprobs top-p
    """,
    "score": "prompt prompt-token-ids routed-experts temperature token-ids",
    "info": "help",
    "verify": """
        max-tokens min-p prompt prompt-token-ids repetition-penalty samples seed temperature
        token-ids top-k top-p
    """,
    "bench": """
        concurrency groups min-p output-tokens prompt-tokens repetition-penalty samples seed
        shared-tokens spread temperature top-k top-p use-n
    """,
    "convert": "aoa-config aoa-tp-degree dry-run like max-shard-mb reverse",
}
METRICS = """
    num_requests_running num_requests_waiting kv_cache_usage_perc kv_cache_cached_perc
    window_evictions_total kv_cache_held_bytes kv_cache_evictions_total num_preemptions_total
    prefix_cache_queries_total prefix_cache_hits_total prompt_tokens_total
    generation_tokens_total request_success_total request_failure_total request_refusal_total
    iteration_tokens_total request_queue_time_seconds time_to_first_token_seconds
    inter_token_latency_seconds e2e_request_latency_seconds scheduler_seconds_total
    expert_activations_total expert_tokens_total
"""
C_FUNCTIONS = """
    arithmetic attention block_matmul close combine dispatch error export gate layer_norm
    log_probs matmul nccl_broadcast nccl_close nccl_id nccl_open numerics_version open_cpu
    open_cuda pool read_config read_streams rms_norm rope rope_table route scale select
    sparse_attention swiglu write_streams
"""
RPCS = {
    "Inference": "Generate GenerateStream Score Abort Tokenize Detokenize GetServerInfo",
    "Control": """
        UpdateWeights UpdateWeightsFromDisk PullWeights JoinBroadcast SetWeightVersion
        ResetPrefixCache Pause Resume Sleep Wake
    """,
}
ROUTES = """
    abort_request continue_generation detokenize finish_weight_update flush_cache generate get_load
    get_model_info get_server_info get_weight_version get_world_size health health_generate
    inference/v1/generate init_weight_transfer_engine is_paused liveness metrics model_info pause
    pause_generation pull_weights release_memory_occupation reset_prefix_cache resume
    resume_memory_occupation server_info sleep start_weight_update tokenize update_weights
    update_weights_from_disk v1/completions v1/loads v1/models wake_up weight_info
"""
CLIENT_METHODS = """
    close info generate generate_batch stream score abort tokenize detokenize update_weights
    update_weights_from_disk pause resume sleep wake
"""
PYTHON_NAMES = {
    "lockstep": """
        AsyncClient Client Completion GenerateOptions Generation InvalidRequestError LockstepError
        OverloadedError Precision Prompt Score ServerInfo UnavailableError WeightSpan Weights
    """,
    "lockstep:Client": CLIENT_METHODS,
    "lockstep:AsyncClient": CLIENT_METHODS,
    "lockstep.torch": """
        align fully_shard record_routes replay_routes set_num_threads token_logprobs weight_hash
    """,
    "lockstep.check": "main",
    "lockstep.mismatch": "measure table plot",
    "lockstep.trl": "GRPOTrainer",
}


def missing(released, present):
    return sorted(set(released.split()) - set(present))


def flags_of(*command):
    usage = subprocess.check_output([*command, "--help"], text=True, timeout=60)
    return re.findall(r"(?:^  |,)--([a-z0-9-]+)", usage, re.MULTILINE)


def test_flags():
    assert missing(DAEMON_FLAGS, flags_of(BIN / "lockstepd")) == []
    for command, flags in CLIENT_FLAGS.items():
        assert missing(flags, flags_of(BIN / "lockstep", *command.split())) == [], command


@pytest.mark.parametrize("service", RPCS)
def test_rpcs(daemon, service):
    found = daemon.methods["Generate"].containing_service.file.pool
    assert (
        missing(RPCS[service], found.FindServiceByName(f"lockstep.v1.{service}").methods_by_name)
        == []
    )


def test_routes(daemon):
    """One that takes only POST answers 405."""
    unknown = [route for route in [*ROUTES.split(), "nowhere"] if daemon.get(f"/{route}")[0] == 404]
    assert unknown == ["nowhere"]


def test_metrics(daemon):
    assert missing(METRICS, re.findall(r"# TYPE lockstep:(\w+)", daemon.get("/metrics")[1])) == []


@pytest.mark.parametrize("owner", PYTHON_NAMES)
def test_python_names(owner):
    found = pkgutil.resolve_name(owner)
    assert missing(PYTHON_NAMES[owner], getattr(found, "__all__", dir(found))) == []


def test_c_functions():
    library = ctypes.CDLL(str(BUILD / "python/lockstep/lib/liblockstep.so"))
    declared = re.findall(r"\blockstep_(\w+)\(", (ROOT / "capi/lockstep.h").read_text())
    exported = [name for name in declared if hasattr(library, f"lockstep_{name}")]
    assert missing(C_FUNCTIONS, exported) == []
