add_library(lockstep_server_cluster STATIC cluster.cc local_ranks.cc rank_facts.cc rank_links.cc)
target_link_libraries(lockstep_server_cluster
  PUBLIC lockstep_server_api PRIVATE lockstep_ranks_proto)
