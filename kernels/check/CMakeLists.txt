add_library(lockstep_check STATIC
  attention_case.cc exact.cc fused_cases.cc op_case.cc block_layout.cc gemm_cases.cc quantized_noise.cc
  rig.cc routing_cases.cc rowwise_cases.cc sampling_cases.cc self_check.cc self_check_cases.cc
  sparse_cases.cc hyper_connection_cases.cc)
target_link_libraries(lockstep_check PUBLIC lockstep_reference)
target_compile_definitions(lockstep_check PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
