add_library(lockstep_model_config STATIC models/decoder_config.cc models/deepseek_families.cc
  models/families.cc models/model_config.cc models/model_numerics.cc models/quantization_config.cc
  models/rope.cc)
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
  dry_run/footprint.cc
  dry_run/report.cc
  engine/batcher.cc
  engine/batchers.cc
  engine/engine.cc
  engine/graph_padding.cc
  engine/page_pool.cc
  engine/random.cc
  engine/route_store.cc
  engine/runner.cc
  engine/sample_task.cc
  engine/sample_text.cc
  engine/scheduler.cc
  engine/score_task.cc
  engine/scorer.cc
  engine/stop_strings.cc
  engine/validation.cc
  engine/window_pages.cc
  fingerprint.cc
  host_limits.cc
  kernel_tuning.cc
  maintenance.cc
  model.cc
  models/forward.cc
  models/grouped_attention.cc
  models/hyper_streams.cc
  models/kv_cache.cc
  models/latent_attention.cc
  models/windowed_attention.cc
  parallel/broadcast_source.cc
  parallel/connect.cc
  parallel/expert_exchange.cc
  parallel/follower.cc
  parallel/gloo_collectives.cc
  parallel/group.cc
  parallel/relay.cc
  parallel/steps.cc
  pool_size.cc
  text_files.cc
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
