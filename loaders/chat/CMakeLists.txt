add_library(lockstep_chat STATIC
  chat_json.cc)
target_link_libraries(lockstep_chat PUBLIC lockstep_config PRIVATE absl::flat_hash_map)
