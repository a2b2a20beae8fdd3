file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(lockstep_reference STATIC ${sources})
target_link_libraries(lockstep_reference PUBLIC lockstep_kernels)
