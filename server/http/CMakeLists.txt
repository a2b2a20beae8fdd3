find_package(nlohmann_json CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

# What reads a request's bytes. It needs no engine, and so can be fuzzed.
add_library(lockstep_http_parsers STATIC errors.cc fields.cc input.cc json_text.cc target.cc)
target_link_libraries(lockstep_http_parsers PUBLIC lockstep_config PRIVATE absl::cord)

# What adapts a chat's messages and parses its replies. It too needs no engine.
add_library(lockstep_http_chat STATIC chat/conventions.cc chat/harmony_chat.cc
  chat/harmony_parser.cc chat/messages.cc chat/parameter_types.cc chat/python_literal.cc
  chat/reply_parser.cc chat/tool_call.cc)
target_link_libraries(lockstep_http_chat PUBLIC lockstep_chat lockstep_http_parsers lockstep_loaders)

add_library(lockstep_server_http STATIC batch.cc call.cc context.cc front.cc
  loopback.cc metrics.cc reply_format.cc routed_experts.cc sglang_generate.cc sglang_meta_info.cc
  sglang_routes.cc shared_fields.cc transport.cc
  vllm_completions.cc vllm_generate.cc vllm_request.cc vllm_routes.cc weight_transfer.cc
  broadcast_call.cc sglang_updates.cc
  chat/chat_completions.cc chat/chat_reply.cc chat/chat_request.cc chat/tokenize.cc)
target_link_libraries(lockstep_server_http
  PUBLIC lockstep_server_api lockstep_http_chat
  PRIVATE lockstep_control_proto absl::cord absl::flat_hash_set Boost::headers
    nlohmann_json::nlohmann_json prometheus-cpp::core)
