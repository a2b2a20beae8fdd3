lockstep_test(cpu_conformance_test
  SOURCES bf16_dot_test.cc cpu_conformance_test.cc cpu_tensor_core_test.cc
  LIBRARIES lockstep_conformance lockstep_cpu)
set_source_files_properties(cpu_tensor_core_test.cc PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_TENSOR_CORE_RECORDS="${LOCKSTEP_TENSOR_CORE_RECORDS}")

# Apart from the kernels, so that the TSan build need not compile them.
lockstep_test(thread_pool_test
  SOURCES thread_pool_test.cc ${PROJECT_SOURCE_DIR}/kernels/cpu/thread_pool.cc
  LIBRARIES lockstep_base Threads::Threads)
