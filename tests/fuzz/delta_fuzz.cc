// The input is a delta's index and the change to one tensor. It is tried as a whole shard, as the
// zstd frame in a sound shard, and as what a sound frame holds.

#include <zlib.h>
#include <zstd.h>

#include <optional>
#include <string>

#include "base/check.h"
#include "base/status.h"
#include "loaders/delta.h"
#include "tests/fuzz/fuzz_input.h"

namespace lockstep::fuzz {
namespace {

constexpr std::string_view kOld = "0123456789abcdef";

std::string Shard(std::string_view bytes, const std::string& checksum) {
  const std::string header = absl::StrFormat(
      R"({"__metadata__":{"w":"%s"},"w":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}})",
      checksum, bytes.size(), bytes.size());
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length))
      .append(header)
      .append(bytes);
}

// The tensor after the delta with that shard, or nothing if the delta is refused.
std::optional<std::string> Patched(std::string_view index, std::string_view shard) {
  const std::string before = Shard(kOld, "");
  const std::filesystem::path file = Write("old/model.safetensors", before);
  const auto old = Checkpoint::Open(file.parent_path()).value();
  Write("delta/shard", shard);
  const auto delta =
      WeightDelta::Open(Write("delta/model.safetensors.index.json", index).parent_path(), 1);
  if (!Accepted(delta.status()) || !delta->has_value()) return std::nullopt;
  if (!Accepted((*delta)->CheckNames(*old)) || !Accepted((*delta)->Apply(*old, file))) {
    return std::nullopt;
  }
  LS_CHECK(std::filesystem::file_size(file) == before.size());
  std::string after(kOld);
  LS_CHECK(old->Read(old->tensors().at("w"), 0, std::as_writable_bytes(std::span(after))).ok());
  return after;
}

// What a change means, so that the fuzzer need not guess a checksum. No length fits both encodings.
std::string Meant(std::string_view change) {
  std::string bytes(kOld);
  if (change.size() == bytes.size()) {
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] ^= change[i];
    return bytes;
  }
  for (size_t i = 0, count = change.size() < 4 ? 0 : (change.size() - 4) / 5; i < count; ++i) {
    bytes[static_cast<uint8_t>(change[4 + 4 * i]) % bytes.size()] = change[4 + 4 * count + i];
  }
  return bytes;
}

void Run(const Input& input) {
  Patched(input.json, input.rest);

  const std::string meant = Meant(input.rest);
  const std::string checksum = absl::StrFormat(
      "%08x", adler32_z(1, reinterpret_cast<const Bytef*>(meant.data()), meant.size()));
  Patched(input.json, Shard(input.rest, checksum));

  std::string frame(ZSTD_compressBound(input.rest.size()), '\0');
  frame.resize(ZSTD_compress(frame.data(), frame.size(), input.rest.data(), input.rest.size(), 1));
  const std::optional<std::string> after = Patched(input.json, Shard(frame, checksum));
  LS_CHECK(!after || after == meant || after == kOld);  // An index may name no tensor.
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::Run({data, size});
  return 0;
}
