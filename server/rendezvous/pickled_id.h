#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// The 128 bytes of a ctypes structure named ncclUniqueId, from `pickle.dumps` of it, which is how
// vLLM publishes one. It matches that one sequence of opcodes and interprets none, so any other
// pickle gives nothing.
std::optional<std::string> IdFromPickle(std::string_view pickle);

}  // namespace lockstep
