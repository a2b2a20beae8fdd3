find_package(nlohmann_json CONFIG REQUIRED)
add_library(lockstep_config STATIC config.cc input_file.cc json_file.cc json_syntax.cc)
target_link_libraries(lockstep_config PUBLIC lockstep_base nlohmann_json::nlohmann_json)

find_package(PkgConfig REQUIRED)
pkg_check_modules(ONIGURUMA REQUIRED IMPORTED_TARGET oniguruma>=6.9.8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash>=0.8.1)
pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET GLOBAL libzstd)
find_package(ZLIB REQUIRED GLOBAL)

add_library(lockstep_loaders STATIC
  aoa/casts.cc
  aoa/conversion.cc
  aoa/gather.cc
  aoa/inverse.cc
  aoa/lexer.cc
  aoa/macros.cc
  aoa/mapped_source.cc
  aoa/note.cc
  aoa/parser.cc
  aoa/planner.cc
  aoa/spool.cc
  aoa/view.cc
  blake3.cc
  checkpoint.cc
  checkpoint_writer.cc
  delta.cc
  folded_names.cc
  key_file.cc
  local_checkpoint.cc
  model_folder.cc
  pickle.cc
  safetensors.cc
  tensor_problems.cc
  tokenizer/added_tokens.cc
  tokenizer/auto_tokenizer.cc
  tokenizer/bpe.cc
  tokenizer/declared_tokens.cc
  tokenizer/detokenizer.cc
  tokenizer/newer_unicode.cc
  tokenizer/nfc.cc
  tokenizer/pre_tokenizer.cc
  tokenizer/regex.cc
  tokenizer/spec.cc
  tokenizer/tokenizer.cc)
target_link_libraries(lockstep_loaders
  PUBLIC lockstep_config
  PRIVATE absl::cleanup absl::flat_hash_map PkgConfig::ONIGURUMA PkgConfig::UTF8PROC
    PkgConfig::XXHASH PkgConfig::ZSTD ZLIB::ZLIB)

add_subdirectory(chat)
