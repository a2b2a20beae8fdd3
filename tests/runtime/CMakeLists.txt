lockstep_test(runtime_test
  SOURCES controller_test.cc draft_policy_test.cc engine_test.cc lifecycle_test.cc load_plan_test.cc
    memory_plan_test.cc ngram_index_test.cc partition_test.cc scheduler_test.cc spec_test.cc
    stop_strings_test.cc
  LIBRARIES lockstep_control)

lockstep_test(host_limits_test SOURCES host_limits_test.cc LIBRARIES lockstep_executor)

lockstep_test(decode_test
  SOURCES decode_test.cc speculation_test.cc
  LIBRARIES lockstep_engine lockstep_cuda_emulated)
target_compile_definitions(decode_test
  PRIVATE LOCKSTEP_QWEN3_FOLDER="${PROJECT_SOURCE_DIR}/tests/bench/qwen3-30b-a3b")

lockstep_test(expert_exchange_test
  SOURCES expert_exchange_test.cc expert_traffic_test.cc
  LIBRARIES lockstep_parallel lockstep_cuda_emulated)

lockstep_test(device_update_test
  SOURCES device_digest_test.cc device_update_test.cc update_rig.cc
  LIBRARIES lockstep_executor lockstep_cuda_emulated)

lockstep_test(rank_facts_test
  SOURCES rank_facts_test.cc
  LIBRARIES lockstep_server_cluster lockstep_reference)
