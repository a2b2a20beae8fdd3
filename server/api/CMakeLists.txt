add_library(lockstep_server_api STATIC
  address.cc chats.cc credentials.cc options.cc replies.cc speculative_config.cc translate.cc
  waiting_output.cc workers.cc)
target_link_libraries(lockstep_server_api
  PUBLIC lockstep_control lockstep_proto absl::flat_hash_map OpenSSL::SSL
  PRIVATE lockstep_environment Boost::headers CLI11::CLI11)
