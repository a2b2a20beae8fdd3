find_package(hwy CONFIG REQUIRED)

# lockstep_add_simd_sources(NAME file...)
# Builds the sources once for each SIMD target, into the namespace that simd.h describes, and adds
# the objects to the existing target NAME. cpu_backend.cc chooses among the targets at run time.
function(lockstep_add_simd_sources name)
  set(avx3 HWY_BASELINE_TARGETS=HWY_AVX3)
  set(avx2 HWY_BASELINE_TARGETS=HWY_AVX2)
  set(neon "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
  set(portable LS_PORTABLE)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    set(targets avx2 avx3 portable)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    set(targets neon portable)
  else()
    set(targets portable)
  endif()

  # The sources are the same each time, so the linter is shown the first build alone.
  set(linted ON)
  foreach(target IN LISTS targets)
    set(objects ${name}_${target})
    add_library(${objects} OBJECT ${ARGN})
    target_compile_definitions(${objects} PRIVATE
      LS_TARGET=${target} HWY_COMPILE_ONLY_STATIC ${${target}})
    target_link_libraries(${objects} PRIVATE lockstep_kernels hwy::hwy)
    set_target_properties(${objects} PROPERTIES EXPORT_COMPILE_COMMANDS ${linted} UNITY_BUILD OFF)
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${objects}>)
    set(linted OFF)
  endforeach()
  target_compile_options(${name}_portable PRIVATE -O1)
endfunction()

set(scalar_sources cpu_backend.cc thread_pool.cc)
add_library(lockstep_cpu STATIC ${scalar_sources})
target_link_libraries(lockstep_cpu
  PUBLIC lockstep_kernels PRIVATE lockstep_reference hwy::hwy Threads::Threads)

file(GLOB simd_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM simd_sources ${scalar_sources})
lockstep_add_simd_sources(lockstep_cpu ${simd_sources})
