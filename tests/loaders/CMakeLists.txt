lockstep_test(loaders_test
  SOURCES files_test.cc pull_test.cc special_files_test.cc tokenizer_test.cc
  LIBRARIES lockstep_loaders absl::cleanup PkgConfig::XXHASH PkgConfig::ZSTD)
lockstep_test(jinja_test SOURCES jinja_test.cc LIBRARIES lockstep_chat lockstep_jinja Threads::Threads)

# For test_tokenizer_oracle.py.
add_executable(tokenizer_driver tokenizer_driver.cc)
target_link_libraries(tokenizer_driver PRIVATE lockstep_loaders lockstep_spec)

# For test_chat_template.py and test_jinja.py.
add_executable(chat_driver chat_driver.cc)
target_link_libraries(chat_driver PRIVATE lockstep_chat lockstep_loaders lockstep_spec)
