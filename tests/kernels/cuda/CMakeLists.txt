add_library(lockstep_cuda_path_cases STATIC path_cases.cc)
target_link_libraries(lockstep_cuda_path_cases PUBLIC lockstep_check)

# What the two programs below share, main included.
add_library(lockstep_gpu_conformance OBJECT conformance_main.cc real_sizes.cc step_probe.cc
  step_probe_test.cc)
target_link_libraries(lockstep_gpu_conformance PUBLIC lockstep_check GTest::gtest)

# The sizes are compiled in, since the programs also run away from the source tree.
set(config_file ${PROJECT_SOURCE_DIR}/tests/bench/qwen3-30b-a3b/config.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${config_file})
file(READ ${config_file} config)
foreach(key hidden_size num_attention_heads num_key_value_heads head_dim num_experts
    num_experts_per_tok moe_intermediate_size vocab_size)
  string(JSON value GET "${config}" ${key})
  string(TOUPPER ${key} name)
  target_compile_definitions(lockstep_gpu_conformance PRIVATE QWEN3_${name}=${value})
endforeach()

lockstep_test(emulated_conformance_test
  SOURCES backend_test.cc decode_plan_test.cc emulated_conformance_test.cc kernels_test.cc
    nccl_test.cc planted_faults_test.cc recorded_steps_test.cc tuner_test.cc
  LIBRARIES lockstep_conformance lockstep_gpu_conformance lockstep_cuda_path_cases
    lockstep_cuda_emulated)
set_source_files_properties(recorded_steps_test.cc PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_EDGE_STEPS="${CMAKE_CURRENT_SOURCE_DIR}/h100_edge_steps.txt")
if(LOCKSTEP_HAS_CUDA)
  target_compile_definitions(emulated_conformance_test PRIVATE LOCKSTEP_HAS_NCCL_HEADER)
  target_include_directories(emulated_conformance_test
    SYSTEM PRIVATE ${LOCKSTEP_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
endif()

lockstep_test(cuda_conformance_test
  SOURCES cuda_conformance_test.cc
  LIBRARIES lockstep_conformance lockstep_gpu_conformance lockstep_cuda_path_cases lockstep_cuda)

add_test(NAME ConformanceFlags.DoWhatTheUsageSays
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/flags_test.sh $<TARGET_FILE:emulated_conformance_test>
    $<TARGET_FILE:cuda_conformance_test>)
