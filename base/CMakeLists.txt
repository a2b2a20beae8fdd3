add_library(lockstep_base INTERFACE)
target_link_libraries(lockstep_base
  INTERFACE absl::status absl::statusor absl::strings absl::str_format)

add_library(lockstep_environment STATIC environment.cc)
target_link_libraries(lockstep_environment PUBLIC lockstep_base)

find_package(spdlog CONFIG REQUIRED)
add_library(lockstep_log STATIC log.cc)
target_link_libraries(lockstep_log PUBLIC lockstep_base PRIVATE spdlog::spdlog)
