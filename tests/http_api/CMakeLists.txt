lockstep_test(reply_parser_test SOURCES reply_parser_test.cc LIBRARIES lockstep_http_chat)

# For test_chat_replies.py.
add_executable(reply_driver reply_driver.cc)
target_link_libraries(reply_driver PRIVATE lockstep_http_chat)
target_compile_options(reply_driver PRIVATE -O1)

# For test_harmony_replies.py.
add_executable(harmony_driver harmony_driver.cc)
target_link_libraries(harmony_driver PRIVATE lockstep_http_chat)
target_compile_options(harmony_driver PRIVATE -O1)
