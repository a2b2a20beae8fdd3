add_library(lockstep_server_cluster STATIC
  cluster.cc follower_links.cc leader_links.cc local_ranks.cc rank_facts.cc)
target_link_libraries(lockstep_server_cluster
  PUBLIC lockstep_server_api PRIVATE lockstep_ranks_proto)
