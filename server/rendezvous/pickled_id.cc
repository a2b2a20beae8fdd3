#include "server/rendezvous/pickled_id.h"

#include <cstdint>
#include <cstring>

#include "kernels/collectives.h"

namespace lockstep {

// It stands for _ctypes._unpickle(MODULE.ncclUniqueId, ({}, ID)). 0x94 is MEMOIZE.
std::optional<std::string> IdFromPickle(std::string_view pickle) {
  const auto take = [&](size_t bytes) {
    const std::string_view taken = pickle.substr(0, bytes);
    pickle.remove_prefix(taken.size());
    return taken;
  };
  const auto expect = [&](std::string_view bytes) { return take(bytes.size()) == bytes; };

  // PROTO 4, or 5 from Python 3.14 on, and a FRAME that holds the rest.
  const std::string_view start = take(3);
  if (start != "\x80\x04\x95" && start != "\x80\x05\x95") return std::nullopt;
  uint64_t frame = 0;
  if (pickle.size() < sizeof(frame)) return std::nullopt;
  std::memcpy(&frame, take(sizeof(frame)).data(), sizeof(frame));
  if (frame != pickle.size()) return std::nullopt;

  // Each global is two SHORT_BINUNICODEs and a STACK_GLOBAL.
  if (!expect("\x8c\x07_ctypes\x94\x8c\x09_unpickle\x94\x93\x94\x8c") || pickle.empty()) {
    return std::nullopt;
  }
  take(static_cast<uint8_t>(take(1)[0]));  // the module, which differs between releases and forks
  if (!expect("\x94\x8c\x0cncclUniqueId\x94\x93\x94")) return std::nullopt;

  // EMPTY_DICT and SHORT_BINBYTES, and then TUPLE2, TUPLE2, REDUCE and STOP.
  if (!expect("}\x94\x43\x80")) return std::nullopt;
  const std::string_view id = take(kNcclIdBytes);
  if (pickle != "\x94\x86\x94\x86\x94R\x94.") return std::nullopt;
  return std::string(id);
}

}  // namespace lockstep
