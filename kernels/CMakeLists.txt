add_library(lockstep_kernels STATIC fused_ops.cc host_device.cc tuning.cc weight_packer.cc)
target_link_libraries(lockstep_kernels PUBLIC lockstep_base)

add_subdirectory(reference)
add_subdirectory(check)
add_subdirectory(cpu)
add_subdirectory(cuda)
