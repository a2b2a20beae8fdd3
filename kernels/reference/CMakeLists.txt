add_library(lockstep_reference STATIC
  attention.cc gemm.cc quantized.cc reference.cc routing.cc rowwise.cc sampling.cc sparse.cc
  hyper_connections.cc tensor_core.cc)
target_link_libraries(lockstep_reference PUBLIC lockstep_kernels)
