find_package(Boost CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)

add_compile_definitions(LOCKSTEP_VERSION="${PROJECT_VERSION}")
# Clang 18 mangles absl::Cord's templates in a new way, which an Abseil from GCC does not have.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-fclang-abi-compat=17>)

add_subdirectory(api)
add_subdirectory(cluster)
add_subdirectory(rendezvous)
add_subdirectory(grpc)
add_subdirectory(http)

# All of the daemon but its CUDA backend, which is real in lockstepd and emulated in the tests.
add_library(lockstep_server OBJECT
  assist.cc device.cc heap_trimmer.cc loading.cc main.cc ports.cc serve.cc signals.cc)
target_link_libraries(lockstep_server
  PUBLIC lockstep_server_cluster lockstep_server_grpc lockstep_server_http lockstep_check
    lockstep_cpu absl::time)

function(lockstep_daemon name cuda_backend)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE lockstep_server ${cuda_backend})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

lockstep_daemon(lockstepd lockstep_cuda)
