add_library(lockstep_server_grpc STATIC control_service.cc grpc_server.cc health.cc
  inference_service.cc received.cc stream_call.cc unary_calls.cc update_sources.cc update_stream.cc)
target_link_libraries(lockstep_server_grpc
  PUBLIC lockstep_server_api
  PRIVATE lockstep_server_rendezvous lockstep_control_proto lockstep_health_proto gRPC::grpc++_reflection)
