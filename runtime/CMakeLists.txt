add_library(lockstep_model_config STATIC spec/read_decoder.cc spec/read_mla.cc
  spec/family.cc spec/model_spec.cc spec/numerics.cc spec/quantization_config.cc
  spec/rope.cc)
target_link_libraries(lockstep_model_config PUBLIC lockstep_kernels lockstep_config)
if(SKBUILD)
  return()
endif()

find_path(RANDOM123_INCLUDE_DIR Random123/philox.h REQUIRED)
find_library(GLOO_LIBRARY gloo REQUIRED)  # Its CMake files want packages that we do not use.

add_library(lockstep_runtime STATIC
  control/controller.cc
  control/pause_holds.cc
  control/update_ledger.cc
  executor/footprint.cc
  executor/dry_run.cc
  engine/batcher.cc
  engine/batchers.cc
  engine/engine.cc
  executor/graph_padding.cc
  cache/block_pool.cc
  engine/random.cc
  engine/route_store.cc
  executor/runner.cc
  engine/sample_task.cc
  engine/sample_text.cc
  engine/scheduler.cc
  engine/score_task.cc
  engine/scorer.cc
  engine/stop_strings.cc
  engine/validation.cc
  cache/sliding_window_group.cc
  executor/fingerprint.cc
  executor/host_limits.cc
  executor/kernel_tuning.cc
  executor/maintenance.cc
  executor/model.cc
  models/decoder.cc
  models/layers/gqa.cc
  models/layers/hyper_connections.cc
  cache/kv_cache.cc
  models/layers/mla.cc
  models/layers/compressed_attention.cc
  weights/broadcast_source.cc
  parallel/connect.cc
  parallel/expert_exchange.cc
  executor/follower.cc
  parallel/gloo_collectives.cc
  parallel/group.cc
  weights/relay.cc
  executor/steps.cc
  executor/memory_plan.cc
  executor/text_files.cc
  weights/attention_tensors.cc
  weights/deepseek_v4_names.cc
  weights/finite.cc
  weights/kept_experts.cc
  weights/load.cc
  weights/load_plan.cc
  weights/mapping.cc
  weights/pair_reader.cc
  weights/quantized_noise.cc
  weights/stored_type.cc
  weights/table_builder.cc
  weights/tensor_match.cc
  weights/tensor_table.cc
  weights/weight_store.cc)
target_include_directories(lockstep_runtime SYSTEM PRIVATE ${RANDOM123_INCLUDE_DIR})
target_link_libraries(lockstep_runtime
  PUBLIC lockstep_model_config lockstep_loaders lockstep_log PkgConfig::XXHASH Threads::Threads
  PRIVATE lockstep_reference ${GLOO_LIBRARY})
