find_package(GTest CONFIG REQUIRED)
find_package(benchmark CONFIG REQUIRED)
include(GoogleTest)

# build/bin holds the programs alone.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# lockstep_test(NAME SOURCES file... LIBRARIES target...)
function(lockstep_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O1)  # Test bodies cost more to compile than to run.
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(cuda_emulator)
add_subdirectory(kernels)
add_subdirectory(loaders)
add_subdirectory(runtime)
add_subdirectory(mtp)
add_subdirectory(http_api)
add_subdirectory(bench)
add_subdirectory(fuzz)

lockstep_daemon(lockstepd-emulated lockstep_cuda_emulated)
lockstep_shared_library(lockstep_shared_emulated lockstep-emulated lockstep_cuda_emulated)
set_target_properties(lockstep_shared_emulated nccl_double
  PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)

if(LOCKSTEP_SANITIZE STREQUAL thread)
  target_sources(lockstepd PRIVATE grpc_tsan.cc)
  target_sources(lockstep PRIVATE grpc_tsan.cc)
endif()
