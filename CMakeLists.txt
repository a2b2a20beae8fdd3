# 3.24, not 3.25: under 3.25's policies, CMake 3.25.1 cannot find CUDA 13.
cmake_minimum_required(VERSION 3.24)

set(version_file ${CMAKE_CURRENT_SOURCE_DIR}/clients/python/lockstep/_version.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_file})
file(STRINGS ${version_file} version REGEX "^__version__")
string(REGEX MATCH "[0-9.]+" version ${version})
project(lockstep VERSION ${version} LANGUAGES C CXX)

option(LOCKSTEP_TESTS "Build the tests, the benchmarks and lockstepd-emulated" ON)
option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)
set(LOCKSTEP_CUDA AUTO CACHE STRING
  "Build the CUDA backend: ON, OFF, or AUTO (if there is nvcc or a GPU)")
set(LOCKSTEP_SANITIZE OFF CACHE STRING "OFF, thread, or address (with UBSan and libFuzzer)")

include(cmake/toolchain.cmake)
include(cmake/sanitize.cmake)
include(cmake/cuda.cmake)

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)

add_subdirectory(base)
add_subdirectory(kernels)
add_subdirectory(loaders)
add_subdirectory(runtime)
add_subdirectory(capi)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(clients/cli)
add_subdirectory(clients/python)

include(cmake/package.cmake)

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
