# A library for each folder. It links only those above it, as it includes only those.

file(GLOB families CONFIGURE_DEPENDS spec/families/*.cc)
set(family_list "")
foreach(family IN LISTS families)
  cmake_path(GET family STEM name)
  string(APPEND family_list " LS_FAMILY(${name})")
endforeach()
file(CONFIGURE OUTPUT generated/family_list.inc CONTENT "${family_list}\n")

function(lockstep_runtime_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_library(lockstep_${folder} STATIC ${sources})
  target_link_libraries(lockstep_${folder} PUBLIC ${ARGN})
endfunction()

lockstep_runtime_library(spec lockstep_kernels lockstep_config)
target_include_directories(lockstep_spec PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(lockstep_spec PRIVATE PkgConfig::XXHASH)

find_library(GLOO_LIBRARY gloo REQUIRED) # Its CMake files want packages that we do not use.
lockstep_runtime_library(parallel lockstep_kernels lockstep_log Threads::Threads ${GLOO_LIBRARY})
lockstep_runtime_library(weights lockstep_spec lockstep_parallel lockstep_loaders PkgConfig::XXHASH)
lockstep_runtime_library(cache lockstep_kernels)
lockstep_runtime_library(models lockstep_weights lockstep_cache)
lockstep_runtime_library(executor lockstep_chat lockstep_models lockstep_reference)
lockstep_runtime_library(engine lockstep_executor absl::flat_hash_map)
find_path(RANDOM123_INCLUDE_DIR Random123/philox.h REQUIRED)
target_include_directories(lockstep_engine SYSTEM PRIVATE ${RANDOM123_INCLUDE_DIR})
lockstep_runtime_library(control lockstep_engine)
