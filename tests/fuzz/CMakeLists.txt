# Every build compiles the targets. Only the one with ASan has libFuzzer to link them with.
set(targets aoa_fuzz config_fuzz delta_fuzz http_fuzz jinja_fuzz safetensors_fuzz tokenizer_fuzz)
foreach(part fuzz_input ${targets})
  add_library(lockstep_${part} OBJECT ${part}.cc)
  target_link_libraries(lockstep_${part} PUBLIC lockstep_loaders)
  target_compile_options(lockstep_${part} PRIVATE -O1)
endforeach()
target_link_libraries(lockstep_delta_fuzz PUBLIC PkgConfig::ZSTD ZLIB::ZLIB)
target_link_libraries(lockstep_http_fuzz PUBLIC lockstep_http_parsers)
target_link_libraries(lockstep_jinja_fuzz PUBLIC lockstep_chat lockstep_jinja)
if(NOT LOCKSTEP_SANITIZE STREQUAL address)
  return()
endif()

foreach(name ${targets})
  add_executable(${name})
  target_link_libraries(${name} PRIVATE lockstep_${name} lockstep_fuzz_input)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
target_link_libraries(config_fuzz PRIVATE lockstep_spec)

# Coverage, for the readers alone: it would slow the kernels.
foreach(readers lockstep_chat lockstep_config lockstep_http_parsers lockstep_jinja lockstep_loaders
    lockstep_spec)
  target_compile_options(${readers} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()
