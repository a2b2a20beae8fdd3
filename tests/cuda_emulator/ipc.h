#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace lockstep::emulator {

// A CUDA IPC handle to a copy of the bytes, which lives as long as this process.
std::string ExportCopy(const void* data, size_t bytes);

// The copy, from any process of the same user. Empty if the handle leads nowhere.
std::optional<std::string> ReadExportedCopy(const std::string& handle);

}  // namespace lockstep::emulator
