add_executable(lockstep bench.cc client.cc commands.cc convert.cc first_difference.cc
  load_run.cc main.cc prompts_file.cc verify.cc workload.cc)
target_compile_definitions(lockstep PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep
  PRIVATE lockstep_chat lockstep_environment lockstep_loaders lockstep_proto lockstep_spec
          CLI11::CLI11 Threads::Threads)
