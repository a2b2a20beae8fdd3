# The package needs three built files: the kernels, their header as cffi reads it, and the API as
# descriptors, which unlike generated code suit every release of protobuf.

# A build folder's python/ can go on PYTHONPATH.
set(package ${PROJECT_BINARY_DIR}/python/lockstep)
file(MAKE_DIRECTORY ${package}/lib)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/lockstep
  lockstep/*.py lockstep/py.typed lockstep/*/__init__.py)
list(TRANSFORM sources REPLACE "/__init__.py$" "")
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/lockstep/${source} ${package}/${source} SYMBOLIC)
endforeach()
file(GLOB links ${package}/*)
foreach(link IN LISTS links)
  if(NOT EXISTS ${link}) # Its source has been removed.
    file(REMOVE ${link})
  endif()
endforeach()
set_target_properties(lockstep_shared PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package}/lib)

file(GLOB protos CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/proto/lockstep/v1/*.proto)
add_custom_command(OUTPUT ${package}/api.binpb DEPENDS ${protos}
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto
    --descriptor_set_out=${package}/api.binpb ${protos})

# cffi takes no directives, and knows the types of stdint.h by itself.
set(header ${PROJECT_SOURCE_DIR}/capi/lockstep.h)
file(TOUCH ${CMAKE_CURRENT_BINARY_DIR}/stdint.h)
add_custom_command(OUTPUT ${package}/lib/lockstep.cdef DEPENDS ${header}
  COMMAND ${CMAKE_C_COMPILER} -E -P -nostdinc -I ${CMAKE_CURRENT_BINARY_DIR} ${header}
    -o ${package}/lib/lockstep.cdef)

add_custom_target(lockstep_descriptors ALL
  DEPENDS ${package}/api.binpb ${package}/lib/lockstep.cdef)
add_dependencies(lockstep_shared lockstep_descriptors)

if(SKBUILD) # pip is building the wheel. deploy/wheel adds the libraries that these need.
  install(FILES ${package}/api.binpb DESTINATION lockstep)
  install(FILES ${header} ${package}/lib/lockstep.cdef DESTINATION lockstep/lib)
  install(TARGETS lockstep_shared DESTINATION lockstep/lib)
  install(TARGETS lockstepd lockstep DESTINATION lockstep/bin)
  install(FILES _lockstep_launcher.py DESTINATION .) # Beside them, in an editable install too.
endif()
