find_package(nlohmann_json CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

# What reads a request's bytes. It needs no engine, and so can be fuzzed.
add_library(lockstep_http_parsers STATIC errors.cc fields.cc input.cc target.cc)
target_link_libraries(lockstep_http_parsers PUBLIC lockstep_config PRIVATE absl::cord)

add_library(lockstep_server_http STATIC batch.cc call.cc context.cc front.cc json_text.cc
  loopback.cc metrics.cc reply_format.cc routed_experts.cc sglang_generate.cc sglang_meta_info.cc
  sglang_routes.cc shared_fields.cc transport.cc
  vllm_completions.cc vllm_generate.cc vllm_request.cc vllm_routes.cc weight_transfer.cc)
target_link_libraries(lockstep_server_http
  PUBLIC lockstep_server_api lockstep_http_parsers
  PRIVATE lockstep_control_proto absl::cord absl::flat_hash_set Boost::headers
    nlohmann_json::nlohmann_json prometheus-cpp::core)
