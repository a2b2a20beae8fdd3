add_subdirectory(jinja)

add_library(lockstep_chat STATIC
  chat_json.cc
  chat_template.cc
  continuation.cc
  media.cc
  template_files.cc)
target_link_libraries(lockstep_chat PUBLIC lockstep_config PRIVATE lockstep_jinja absl::flat_hash_map)
