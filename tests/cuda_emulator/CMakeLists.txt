find_package(Boost CONFIG REQUIRED COMPONENTS context)

# For code that includes kernels/cuda/ptx.cuh. A GPU faults on a misaligned access, and so does this.
function(lockstep_emulate_cuda target)
  target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/include)
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
endfunction()

set_source_files_properties(${LOCKSTEP_CUDA_KERNELS} PROPERTIES LANGUAGE CXX)
add_library(lockstep_emulated_kernels OBJECT ${LOCKSTEP_CUDA_KERNELS})
set_target_properties(lockstep_emulated_kernels PROPERTIES UNITY_BUILD OFF)
lockstep_emulate_cuda(lockstep_emulated_kernels)
target_compile_options(lockstep_emulated_kernels PRIVATE -O2)

add_library(lockstep_cuda_emulated STATIC
  emulated_backend.cc emulated_gpu.cc fiber.cc grid.cc hopper.cc instructions.cc ipc.cc
  memory.cc mma_tile.cc nccl_double.cc
  $<TARGET_OBJECTS:lockstep_cuda_host> $<TARGET_OBJECTS:lockstep_emulated_kernels>)
target_link_libraries(lockstep_cuda_emulated PUBLIC lockstep_reference PRIVATE Boost::context)

add_library(nccl_double SHARED nccl_double.cc nccl_exports.cc)
target_link_libraries(nccl_double PRIVATE lockstep_kernels)

set(LOCKSTEP_TENSOR_CORE_RECORDS ${PROJECT_SOURCE_DIR}/../shared/data/tensor_cores CACHE PATH
  "Optional test data: a folder with h100_bf16.txt and a100_bf16.txt (see docs/cuda.md)")

lockstep_test(emulator_test
  SOURCES emulator_test.cc tensor_core_test.cc
  LIBRARIES lockstep_cuda_emulated)
lockstep_emulate_cuda(emulator_test)
target_compile_definitions(emulator_test
  PRIVATE LOCKSTEP_TENSOR_CORE_RECORDS="${LOCKSTEP_TENSOR_CORE_RECORDS}")
