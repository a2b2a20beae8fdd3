#include "tests/fuzz/fuzz_input.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <random>
#include <string>

#include "base/check.h"
#include "loaders/utf8.h"

namespace lockstep::fuzz {
namespace {

struct Folder {
  Folder() { LS_CHECK(mkdtemp(path.data()) != nullptr); }
  ~Folder() { std::filesystem::remove_all(path); }

  std::string path = std::filesystem::temp_directory_path() / "lockstep-fuzz-XXXXXX";
};

// clang-format off
constexpr std::string_view kEdgeValues[] = {
    "0", "1", "2", "3", "-1", "0.5", "1.0000000001", "65536", "16777216", "2147483648",
    "4611686018427387903", "18446744073709551615", "2e-38", "3e38", "1e300",
    "null", "true", "false", "[]", "[0]", "{}", R"("")", R"(" ")", R"("\u0000\n")", R"("é")"};
// clang-format on

// Most changes to bytes only break the syntax. This one replaces a member's value, and keeps it.
bool ReplaceValue(std::string& text, std::minstd_rand& random) {
  const size_t colon = text.find("\":", random() % (text.size() + 1));
  if (colon == std::string::npos) return false;
  const size_t begin = text.find_first_not_of(" [", colon + 2);
  const size_t end = text.find_first_of(",]}", begin);
  if (end == std::string::npos || text[begin] == '{') return false;
  text.replace(begin, end - begin, kEdgeValues[random() % std::size(kEdgeValues)]);
  return true;
}

}  // namespace

Input::Input(const uint8_t* data, size_t size)
    : whole(reinterpret_cast<const char*>(data), size),
      json(whole.substr(0, whole.find('\0'))),
      rest(whole.substr(std::min(json.size() + 1, size))) {}

std::filesystem::path Write(const char* name, std::string_view bytes) {
  static const Folder folder;
  std::filesystem::path path = std::filesystem::path(folder.path) / name;
  std::filesystem::create_directories(path.parent_path());
  std::filesystem::remove(path);  // Some file systems flush a file that is cut and rewritten.
  LS_CHECK((std::ofstream(path, std::ios::binary) << bytes).flush().good());
  return path;
}

bool Accepted(const absl::Status& status) {
  const std::string_view message(status.message().data(), status.message().size());
  LS_CHECK(message.size() < 2000);
  LS_CHECK(ValidUtf8Length(message) == message.size());
  LS_CHECK(std::ranges::none_of(message, [](uint8_t byte) { return byte < ' '; }));
  return status.ok();
}

}  // namespace lockstep::fuzz

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  std::string text(data, data + size);
  if (random() % 2 == 0 || !lockstep::fuzz::ReplaceValue(text, random) || text.size() > max_size) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  std::ranges::copy(text, data);
  return text.size();
}
