add_executable(lockstep bench.cc client.cc commands.cc convert.cc first_difference.cc main.cc
  verify.cc)
target_compile_definitions(lockstep PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep
  PRIVATE lockstep_environment lockstep_loaders lockstep_proto lockstep_spec CLI11::CLI11
          Threads::Threads)
