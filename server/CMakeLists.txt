find_package(Boost CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

# What reads a request's bytes. It needs no engine, and so can be fuzzed.
add_library(lockstep_http_parsers STATIC http/errors.cc http/fields.cc http/input.cc http/target.cc)
target_link_libraries(lockstep_http_parsers PUBLIC lockstep_config)

set(http batch.cc call.cc front.cc json_text.cc loopback.cc reply_format.cc routed_experts.cc
  sglang_generate.cc sglang_routes.cc transport.cc vllm_completions.cc vllm_generate.cc
  vllm_request.cc vllm_routes.cc weight_transfer.cc)
list(TRANSFORM http PREPEND http/)

# All of the daemon but its CUDA back end, which is real in lockstepd and emulated in the tests.
add_library(lockstep_server OBJECT
  address.cc calls.cc cluster.cc control_service.cc credentials.cc device.cc grpc_server.cc health.cc
  heap_trimmer.cc ${http} inference_service.cc loading.cc local_ranks.cc main.cc metrics.cc options.cc
  rank_facts.cc rank_links.cc received.cc replies.cc signals.cc translate.cc update_sources.cc
  update_stream.cc waiting_output.cc workers.cc)
target_compile_definitions(lockstep_server PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
# Clang 18 mangles absl::Cord's templates in a new way, which an Abseil from GCC does not have.
target_compile_options(lockstep_server PRIVATE $<$<CXX_COMPILER_ID:Clang>:-fclang-abi-compat=17>)
target_link_libraries(lockstep_server
  PUBLIC lockstep_runtime lockstep_check lockstep_cpu lockstep_proto lockstep_control_proto
    lockstep_health_proto lockstep_ranks_proto gRPC::grpc++_reflection OpenSSL::SSL prometheus-cpp::core
  PRIVATE absl::cord absl::flat_hash_map absl::flat_hash_set absl::time Boost::headers CLI11::CLI11
    lockstep_environment lockstep_http_parsers nlohmann_json::nlohmann_json)

function(lockstep_daemon name cuda_backend)
  add_executable(${name})
  target_link_libraries(${name}
    PRIVATE lockstep_server lockstep_proto lockstep_control_proto lockstep_health_proto
      lockstep_ranks_proto ${cuda_backend})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

lockstep_daemon(lockstepd lockstep_cuda)
