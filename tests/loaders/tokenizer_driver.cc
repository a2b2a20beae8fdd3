// Lets tests in Python use the tokenizer: tokenizer_driver TOKENIZER_JSON|FOLDER.
//
// It prints the tokenizer's size, and then answers each line of standard input with one line. FLAG
// is 0 or 1, for adding or skipping special tokens. A text is "x" followed by its bytes in hex.
//
//   encode FLAG TEXT    the ids
//   decode FLAG ID...   the text
//   stream FLAG ID...   a text for each id, and one more for the flush
//   eos                 a folder's end-of-sequence id, or None
//   warning             what loading a folder had to say

#include <cstdint>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "loaders/tokenizer/auto_tokenizer.h"
#include "loaders/tokenizer/detokenizer.h"
#include "loaders/tokenizer/tokenizer.h"
#include "runtime/spec/read_spec.h"

namespace lockstep {
namespace {

std::string Hex(const std::string& text) { return absl::StrCat("x", absl::BytesToHexString(text)); }

absl::StatusOr<std::string> Answer(const AutoTokenizer& loaded, const std::string& line) {
  if (line == "eos") return loaded.eos_token_id ? absl::StrCat(*loaded.eos_token_id) : "None";
  const Tokenizer& tokenizer = *loaded.tokenizer;
  std::istringstream words(line);
  std::string command;
  bool flag = false;
  words >> command >> flag;
  if (std::string text; command == "encode" && words >> text) {
    LS_ASSIGN_OR_RETURN(const std::vector<int32_t> ids,
                        tokenizer.Encode(absl::HexStringToBytes(text.substr(1)), flag));
    return absl::StrJoin(ids, " ");
  }
  const std::vector<int32_t> ids(std::istream_iterator<int32_t>(words), {});
  if (command == "decode") return Hex(tokenizer.Decode(ids, flag));
  if (command != "stream") return Invalid("bad request %s", Quoted(line));
  Detokenizer stream(tokenizer, flag);
  std::string answer;
  for (const int32_t id : ids) absl::StrAppend(&answer, Hex(stream.Push(id)), " ");
  return answer + Hex(stream.Flush());
}

absl::Status Serve(const char* path) {
  AutoTokenizer loaded;
  if (std::filesystem::is_directory(path)) {
    LS_ASSIGN_OR_RETURN(const Config config,
                        Config::Read(std::filesystem::path(path) / "config.json"));
    LS_ASSIGN_OR_RETURN(loaded,
                        AutoTokenizer::Load(path, TokenizerClassOf(config.Text("model_type"))));
  } else {
    LS_ASSIGN_OR_RETURN(loaded.tokenizer, Tokenizer::Load(path));
  }
  if (loaded.tokenizer == nullptr) return Invalid("no tokenizer: %s", loaded.warning);
  std::cout << loaded.tokenizer->size() << '\n';
  for (std::string line; std::getline(std::cin, line);) {
    LS_ASSIGN_OR_RETURN(const std::string answer, Answer(loaded, line));
    std::cout << answer << '\n';
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  std::cin.tie(nullptr);
  const absl::Status status =
      argc == 2 ? lockstep::Serve(argv[1])
                : lockstep::Invalid("usage: tokenizer_driver TOKENIZER_JSON|FOLDER");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
