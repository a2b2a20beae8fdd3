add_library(lockstep_conformance_cases STATIC
  conformance_cases.cc head_count_cases.cc hybrid_cases.cc option_cases.cc quantized_cases.cc
  sparse_cases.cc)
target_link_libraries(lockstep_conformance_cases PUBLIC lockstep_check)

add_library(lockstep_conformance OBJECT conformance.cc)
target_link_libraries(lockstep_conformance PUBLIC lockstep_conformance_cases GTest::gtest)

lockstep_test(reference_test
  SOURCES formulas_test.cc numerics_test.cc quantization_test.cc reference_test.cc self_check_test.cc
  LIBRARIES lockstep_conformance_cases)

add_subdirectory(cpu)
add_subdirectory(cuda)
