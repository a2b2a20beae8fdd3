find_package(hwy CONFIG REQUIRED)

add_executable(kernel_bench kernel_bench.cc recurrent_bench.cc)
target_link_libraries(kernel_bench PRIVATE lockstep_cpu benchmark::benchmark)
target_compile_options(kernel_bench PRIVATE -O1)  # The time is spent in the library.

add_executable(machine_limits machine_limits.cc)
target_link_libraries(machine_limits PRIVATE hwy::hwy Threads::Threads)

add_executable(scaling_bench scaling_bench.cc)
target_link_libraries(scaling_bench PRIVATE lockstep_engine benchmark::benchmark)

add_executable(grpc_sink grpc_sink.cc)
target_link_libraries(grpc_sink PRIVATE lockstep_control_proto)
