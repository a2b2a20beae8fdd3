set(kernels
  add_norm.cu attention_bf16.cu attention_decode.cu attention_f32.cu combine.cu dispatch.cu
  elementwise.cu router_logits.cu gemm_bf16.cu gemm_f32.cu gemm_qkv.cu gemm_quantized.cu layer_norm.cu
  log_probs.cu pool.cu prepare_qkv.cu rms_norm.cu rope.cu route.cu sample.cu select.cu
  sparse_attention_bf16.cu hyper_connections.cu)
list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(LOCKSTEP_CUDA_KERNELS ${kernels} CACHE INTERNAL "The kernel sources, for the emulator")

# The host code that the real and the emulated backend share.
add_library(lockstep_cuda_host OBJECT decode_plan.cc device_backend.cc gemm_tiles.cc gemm_trial.cc
  gemms.cc kernel_profile.cc nccl_group.cc overlap_trial.cc staging.cc stream.cc trial_memory.cc
  tuner.cc)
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
