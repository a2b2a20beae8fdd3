file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(lockstep_capi OBJECT ${sources})
target_link_libraries(lockstep_capi PUBLIC lockstep_check lockstep_cpu lockstep_spec)

# libNAME.so, with a CUDA backend that is real in the package and emulated in the tests.
function(lockstep_shared_library target name cuda_backend)
  add_library(${target} SHARED)
  target_link_libraries(${target} PRIVATE lockstep_capi ${cuda_backend})
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map,--as-needed)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name})
endfunction()

lockstep_shared_library(lockstep_shared lockstep lockstep_cuda)
