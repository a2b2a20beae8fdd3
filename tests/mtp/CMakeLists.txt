# For test_draft_logits.py.
add_executable(mtp_driver mtp_driver.cc)
target_link_libraries(mtp_driver PRIVATE lockstep_executor lockstep_cpu lockstep_cuda_emulated)
target_compile_options(mtp_driver PRIVATE -O1)
