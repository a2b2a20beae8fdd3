# Debian's Protobuf has no CONFIG file.
find_package(Protobuf CONFIG QUIET GLOBAL)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED GLOBAL)
endif()
find_package(gRPC CONFIG REQUIRED GLOBAL)

add_custom_target(lockstep_generated)  # The code below, not compiled

# Generates NAME.pb.cc, and NAME.grpc.pb.cc if SERVICE is given, into a new library.
function(lockstep_proto target root name)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(sources ${stem}.pb.cc ${stem}.pb.h)
  set(plugin "")
  if("SERVICE" IN_LIST ARGN)
    list(APPEND sources ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    set(plugin --grpc_out=. --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  add_custom_command(OUTPUT ${sources}
    COMMAND protobuf::protoc -I ${root} --cpp_out=. ${plugin} ${root}/${name}.proto
    DEPENDS ${root}/${name}.proto)
  add_custom_target(${target}_generated DEPENDS ${sources})
  add_dependencies(lockstep_generated ${target}_generated)
  add_library(${target} STATIC ${sources})
  # Without the folder's name in __FILE__, builds share these objects in ccache.
  target_compile_options(${target} PRIVATE -w -fmacro-prefix-map=${PROJECT_BINARY_DIR}/=)
  target_include_directories(${target} SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${target} PUBLIC gRPC::grpc++ protobuf::libprotobuf)
endfunction()

lockstep_proto(lockstep_proto ${CMAKE_CURRENT_SOURCE_DIR} lockstep/v1/inference SERVICE)
lockstep_proto(lockstep_control_proto ${CMAKE_CURRENT_SOURCE_DIR} lockstep/v1/control SERVICE)
lockstep_proto(lockstep_ranks_proto ${CMAKE_CURRENT_SOURCE_DIR} lockstep/internal/ranks SERVICE)

find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto REQUIRED)
lockstep_proto(lockstep_health_proto ${GRPC_PROTO_DIR} grpc/health/v1/health SERVICE)
