add_library(lockstep_jinja STATIC
  arithmetic.cc
  builtin.cc
  compare.cc
  containers.cc
  dict_methods.cc
  evaluator.cc
  expression_parser.cc
  filters.cc
  format.cc
  globals.cc
  json.cc
  lexer.cc
  lookup.cc
  loop.cc
  parser.cc
  sandbox.cc
  scopes.cc
  sequence_filters.cc
  string_methods.cc
  template.cc
  tests.cc
  unicode.cc
  value.cc)
target_link_libraries(lockstep_jinja
  PUBLIC lockstep_base nlohmann_json::nlohmann_json
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::int128 PkgConfig::UTF8PROC)
