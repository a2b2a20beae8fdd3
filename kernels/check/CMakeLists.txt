file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(lockstep_check STATIC ${sources})
target_link_libraries(lockstep_check PUBLIC lockstep_reference)
target_compile_definitions(lockstep_check PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
