lockstep_test(loaders_test
  SOURCES files_test.cc pull_test.cc special_files_test.cc tokenizer_test.cc
  LIBRARIES lockstep_loaders absl::cleanup PkgConfig::XXHASH PkgConfig::ZSTD)

# For test_tokenizer_oracle.py.
add_executable(tokenizer_driver tokenizer_driver.cc)
target_link_libraries(tokenizer_driver PRIVATE lockstep_loaders lockstep_spec)
