file(GLOB kernels CONFIGURE_DEPENDS *.cu)
set(LOCKSTEP_CUDA_KERNELS ${kernels} CACHE INTERNAL "The kernel sources, for the emulator")

# The host code that the real and the emulated backend share.
add_library(lockstep_cuda_host OBJECT decode_plan.cc device_backend.cc gemm_tiles.cc gemm_trial.cc
  gemms.cc interconnect.cc kernel_profile.cc nccl_group.cc ops.cc overlap_trial.cc staging.cc
  stream.cc trial_memory.cc tuner.cc weight_copier.cc weight_packer.cc)
target_link_libraries(lockstep_cuda_host PUBLIC lockstep_kernels)

add_library(lockstep_no_cuda STATIC no_cuda.cc)
target_link_libraries(lockstep_no_cuda PUBLIC lockstep_kernels)

if(NOT LOCKSTEP_HAS_CUDA)
  add_library(lockstep_cuda ALIAS lockstep_no_cuda)
  return()
endif()

add_library(lockstep_cuda_kernels OBJECT ${kernels})
# Tools that read compile_commands.json get these files as the emulator compiles them.
set_target_properties(lockstep_cuda_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD OFF)

add_library(lockstep_cuda STATIC cublaslt.cc cudart_gpu.cc nccl_api.cc
  $<TARGET_OBJECTS:lockstep_cuda_host> $<TARGET_OBJECTS:lockstep_cuda_kernels>)
target_link_libraries(lockstep_cuda PUBLIC lockstep_kernels PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
