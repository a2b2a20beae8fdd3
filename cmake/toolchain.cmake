# Compiler settings shared by every target.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Most of a file's compile time goes on the headers of gRPC, Abseil and JSON, so a target's files are
# compiled in batches. Their file-local names must differ. Kernels are compiled one by one.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile several sources at once")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)

find_program(CCACHE ccache)
if(CCACHE)
  # With paths made relative, checkouts share their objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

include_directories(${PROJECT_SOURCE_DIR})

# -ffp-contract=off is part of the arithmetic contract: a*b+c fuses only where the source says so.
# Argument structs are filled by designated initialisers that leave optional fields out.
set(host_options -ffp-contract=off -fno-math-errno -fno-semantic-interposition
  -Wall -Wextra -Wno-missing-field-initializers)
if(LOCKSTEP_WERROR)
  list(APPEND host_options -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_options}>")
