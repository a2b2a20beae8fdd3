#include "loaders/aoa/parser.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "loaders/aoa/lexer.h"
#include "loaders/config.h"
#include "loaders/input_file.h"
#include "loaders/json_file.h"

namespace lockstep::aoa {
namespace {

constexpr int64_t kLargestFile = 16 << 20;
// What these cost a Budget, which so allows about 250,000 statements.
constexpr int64_t kStatementCost = 12;
constexpr int64_t kNameCost = 2;

class Parser {
 public:
  Parser(std::string_view text, int entry, const Settings& settings, Budget& budget)
      : lexer_(text, entry),
        settings_(settings),
        budget_(budget),
        token_(lexer_.Next()),
        next_(lexer_.Next()) {}

  absl::Status AppendTo(Program& program) {
    while (token_.kind != Token::kEnd) {
      // What follows a statement on its line may have been meant as a part of it.
      if (StartsLine()) start_ = token_.offset;
      if (token_.text == "aoa_config_reverse" && next_.Is("=")) {
        Take();
        Take();
        const std::string value = absl::AsciiStrToLower(token_.text);
        if (value != "true" && value != "false") return Expected("true or false");
        program.reverse = value == "true";
        Take();
      } else {
        LS_RETURN_IF_ERROR(ReadStatement(program.statements.emplace_back()));
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Attribute {
    Token key;
    Token value;
  };

  Token Take() { return last_ = std::exchange(token_, std::exchange(next_, lexer_.Next())); }
  bool TakeIf(std::string_view mark) { return token_.Is(mark) && Take().kind == Token::kMark; }
  bool StartsLine() const {
    return last_.kind == Token::kEnd || last_.place.line < token_.place.line;
  }

  absl::Status Error(const Token& token, const std::string& problem) const {
    return token.place.Error(problem, lexer_.Shown(start_, lexer_.LineEnd(token.offset)));
  }

  absl::Status Keep(int64_t cost) {
    const absl::Status status = budget_.Keep(cost);
    return status.ok() ? status : Error(token_, std::string(status.message()));
  }

  absl::Status Expected(const char* what) const {
    if (token_.kind == Token::kBad) {
      const bool in_name =
          last_.kind == Token::kName && last_.offset + last_.text.size() == token_.offset;
      return Error(token_,
                   token_.text + (in_name ? "; a name holds letters, digits, _ and ." : ""));
    }
    return Error(token_,
                 absl::StrCat("expected ", what, ", found ",
                              token_.kind == Token::kEnd ? "the end" : Quoted(token_.text)));
  }

  absl::Status ReadStatement(Statement& statement) {
    const size_t start = token_.offset;
    LS_RETURN_IF_ERROR(Keep(kStatementCost));
    do {
      LS_RETURN_IF_ERROR(ReadName(statement.left.emplace_back()));
    } while (TakeIf(","));
    statement.arrow = token_.place;
    if (!TakeIf("->")) return Expected("\",\" or \"->\"");
    start_ = start;
    LS_RETURN_IF_ERROR(ReadName(statement.right.emplace_back()));

    attributes_.clear();
    std::optional<Token> open_comma;  // the last one that ended a line
    while (TakeIf(",")) {
      const bool fused = statement.fusion != Fusion::kNone;
      const bool ends_line = StartsLine();
      if (ends_line) open_comma = last_;
      // Paddle lets a comma follow a fused macro.
      if (fused && (token_.kind == Token::kEnd || (ends_line && !next_.Is("=")))) break;
      if (token_.kind != Token::kName) return Expected("a name or an attribute");
      if (next_.Is("=")) {
        LS_RETURN_IF_ERROR(ReadAttribute());
      } else if (const Fusion fusion = FusionOf(token_.text); fusion != Fusion::kNone) {
        if (fused) return Error(token_, "a second fused macro");
        statement.fusion = fusion;
        Take();
      } else if (attributes_.empty() && !fused) {
        LS_RETURN_IF_ERROR(ReadName(statement.right.emplace_back()));
      } else {
        return ends_line ? Error(last_, "no attribute follows this comma")
                         : Expected("an attribute");
      }
    }
    if (open_comma && token_.Is("->")) return Error(*open_comma, "this comma joins two statements");
    statement.text = lexer_.Shown(start_, token_.offset);
    LS_RETURN_IF_ERROR(CheckNames(statement));
    return TakeAttributes(statement);
  }

  static Fusion FusionOf(const std::string& tag) {
    if (tag == "fused_qkv") return Fusion::kQkv;
    if (tag == "fused_qkv_old") return Fusion::kQkvOld;
    return tag == "fused_ffn" ? Fusion::kFfn : Fusion::kNone;
  }

  absl::Status ReadName(Name& name) {
    if (token_.kind != Token::kName) return Expected("a name");
    LS_RETURN_IF_ERROR(Keep(kNameCost));
    const Token token = Take();
    name = {.text = token.text, .place = token.place, .transposed = token.text.ends_with("^T")};
    if (name.transposed) name.text.resize(name.text.size() - 2);
    if (name.text.find('^') != std::string::npos) return Error(token, "^ must be a final ^T");
    if (std::ranges::count(name.text, '*') > 1) return Error(token, "a name may hold one *");
    if (!TakeIf("[")) return absl::OkStatus();

    auto& [begin, end] = name.range.emplace();
    for (const auto& [bound, mark] : {std::pair{&begin, ":"}, {&end, "]"}}) {
      if (token_.kind != Token::kNumber) return Expected("a number, as in name[0:4]");
      LS_ASSIGN_OR_RETURN(*bound, Number(Take(), 0));
      if (!TakeIf(mark)) return Expected("the form name[0:4]");
    }
    return begin < end ? absl::OkStatus() : Error(token, "the range is empty");
  }

  absl::Status ReadAttribute() {
    const Token key = Take();
    Take();
    if (token_.kind != Token::kNumber && token_.kind != Token::kString &&
        token_.kind != Token::kVariable) {
      return Expected("a number or a quoted string");
    }
    if (attributes_.try_emplace(key.text, Attribute{key, Take()}).second) return absl::OkStatus();
    return Error(key, absl::StrCat(Quoted(key.text), " is given twice"));
  }

  static absl::Status CheckNames(Statement& statement) {
    for (const Name& name : statement.right) {
      if (name.transposed) return statement.Error(name.place, "^T belongs on the left");
    }
    for (std::vector<Name>* side : {&statement.left, &statement.right}) {
      const auto blank = std::ranges::find(*side, "_", &Name::text);
      if (blank == side->end()) continue;
      if (side->size() > 1 || statement.left.empty()) {
        return statement.Error(blank->place, "_ must stand alone, and on one side");
      }
      side->clear();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Number(const Token& token, int64_t lowest) const {
    int64_t value = -1;
    if (token.kind == Token::kVariable && settings_.variable) {
      const absl::StatusOr<int> found = settings_.variable(token.text.substr(1));
      if (!found.ok()) return Error(token, std::string(found.status().message()));
      value = *found;
    } else if (token.kind != Token::kNumber || !absl::SimpleAtoi(token.text, &value)) {
      value = -1;
    }
    if (value >= lowest && value <= kLargestCount) return value;
    return Error(token, absl::StrFormat("expected a number from %d to %d", lowest, kLargestCount));
  }

  std::optional<Token> TakeValue(const char* key) {
    auto attribute = attributes_.extract(key);
    return attribute ? std::optional(std::move(attribute.mapped().value)) : std::nullopt;
  }

  template <typename Target>
  absl::Status TakeNumber(const char* key, int64_t lowest, Target& target) {
    if (const std::optional<Token> value = TakeValue(key)) {
      LS_ASSIGN_OR_RETURN(target, Number(*value, lowest));
    }
    return absl::OkStatus();
  }

  absl::Status TakeType(const char* key, std::optional<Float>& target) {
    const std::optional<Token> value = TakeValue(key);
    if (!value) return absl::OkStatus();
    if (value->text == "float16") target = Float::kF16;
    if (value->text == "bfloat16") target = Float::kBf16;
    if (value->text == "float32") target = Float::kF32;
    return target ? absl::OkStatus() : Error(*value, "expected 'float16', 'bfloat16' or 'float32'");
  }

  absl::Status TakePermutation(Statement& statement) {
    const std::optional<Token> value = TakeValue("permute");
    if (!value) return absl::OkStatus();
    const std::string list(absl::StripAsciiWhitespace(value->text));
    const bool tuple = list.starts_with('(') && list.ends_with(')');
    bool valid = tuple || (list.starts_with('[') && list.ends_with(']'));
    Shape& order = statement.permute.emplace();
    const std::string inner = valid ? list.substr(1, list.size() - 2) : "";
    for (const absl::string_view axis : absl::StrSplit(inner, ',', absl::SkipWhitespace())) {
      valid &= absl::SimpleAtoi(axis, &order.emplace_back());
    }
    valid &= !tuple || !order.empty();
    for (int64_t& axis : order) axis += axis < 0 ? std::ssize(order) : 0;
    for (int64_t axis = 0; axis < std::ssize(order); ++axis) {
      valid &= std::ranges::count(order, axis) == 1;
    }
    return valid ? absl::OkStatus() : Error(*value, "expected each axis once, as in '[1, 0]'");
  }

  static bool HasStar(const std::vector<Name>& side) {
    return std::ranges::any_of(
        side, [](const Name& name) { return name.text.find('*') != name.text.npos; });
  }

  // Only a side that is one name is fused, and has a degree.
  absl::Status TakeDegrees(Statement& statement) {
    const auto single = [](const std::vector<Name>& side) {
      return side.size() == 1 && !side[0].range && !HasStar(side);
    };
    const bool left = single(statement.left), right = single(statement.right);
    std::optional<int64_t> src, dst;
    if (left) LS_RETURN_IF_ERROR(TakeNumber("src_tp_degree", 1, src));
    if (right) LS_RETURN_IF_ERROR(TakeNumber("dst_tp_degree", 1, dst));
    int64_t degree = src.value_or(dst.value_or(1));
    if (left && right ? !(src && dst) : !(src || dst)) {
      degree = settings_.tp_degree;
      LS_RETURN_IF_ERROR(TakeNumber("tp_degree", 1, degree));
      if (left && right && degree != 1) {
        return statement.Error("both sides are fused, so give src_tp_degree and dst_tp_degree");
      }
    }
    statement.src_degree = src.value_or(degree);
    statement.dst_degree = dst.value_or(degree);
    return absl::OkStatus();
  }

  absl::Status TakeFusedAttributes(Statement& statement) {
    statement.axis = statement.axis.value_or(1);
    // The layout of fused_qkv is the same for every degree.
    if (statement.fusion != Fusion::kQkv) LS_RETURN_IF_ERROR(TakeDegrees(statement));
    if (statement.fusion == Fusion::kFfn) return absl::OkStatus();

    LS_RETURN_IF_ERROR(TakeNumber("num_heads", 1, statement.heads));
    LS_RETURN_IF_ERROR(TakeNumber("num_key_value_groups", 1, statement.kv_heads));
    if (statement.heads == 0 || statement.kv_heads == 0) {
      return statement.Error("fused q, k and v need num_heads and num_key_value_groups");
    }
    if (statement.heads % statement.kv_heads == 0) return absl::OkStatus();
    return statement.Error(
        absl::StrFormat("num_key_value_groups, the count of KV heads, is %d and does not divide %d",
                        statement.kv_heads, statement.heads));
  }

  absl::Status TakeCast(Statement& statement) {
    if (attributes_.contains("dtype")) return TakeType("dtype", statement.dst_dtype);
    LS_RETURN_IF_ERROR(TakeType("src_dtype", statement.src_dtype));
    LS_RETURN_IF_ERROR(TakeType("dst_dtype", statement.dst_dtype));
    if (statement.src_dtype.has_value() == statement.dst_dtype.has_value()) return absl::OkStatus();
    return statement.Error("src_dtype and dst_dtype go together");
  }

  absl::Status TakeAttributes(Statement& statement) {
    if (HasStar(statement.left) || HasStar(statement.right)) {
      LS_RETURN_IF_ERROR(TakeNumber("count", 1, statement.count));
    }
    const bool moves = !statement.left.empty() && !statement.right.empty();
    if (moves) LS_RETURN_IF_ERROR(TakeNumber("axis", 0, statement.axis));
    if (statement.fusion != Fusion::kNone) {
      if (!moves) return statement.Error("a fused macro needs names on both sides");
      LS_RETURN_IF_ERROR(TakeFusedAttributes(statement));
    } else if (moves && !statement.axis) {
      LS_RETURN_IF_ERROR(TakePermutation(statement));
      LS_RETURN_IF_ERROR(TakeCast(statement));
    }
    if (attributes_.empty()) return absl::OkStatus();
    const Token& key = attributes_.begin()->second.key;
    const bool apart = moves && (key.text.ends_with("dtype") || key.text == "permute");
    return Error(key, absl::StrCat(Quoted(key.text), apart ? " needs a statement of its own"
                                                           : " is no attribute of this statement"));
  }

  Lexer lexer_;
  const Settings& settings_;
  Budget& budget_;
  Token last_;
  Token token_;
  Token next_;
  size_t start_ = 0;                             // of the statement being read
  std::map<std::string, Attribute> attributes_;  // of that statement, until they are taken
};

// Other keys are left to other readers, but one that starts like ours is a misspelling.
absl::Status CheckKeys(std::string_view text) {
  LS_ASSIGN_OR_RETURN(const nlohmann::json object, ParseJsonObject(text));
  for (const auto& member : object.items()) {
    const std::string& key = member.key();
    if (key.starts_with("aoa_") && key != "aoa_statements" && key != "aoa_config_reverse") {
      return Invalid("unknown key %s; expected aoa_statements or aoa_config_reverse", Quoted(key));
    }
  }
  return absl::OkStatus();
}

}  // namespace

Settings ModelSettings(const std::filesystem::path& folder, int tp_degree) {
  const auto variable = [config = Config::Read(folder / "config.json")](
                            const std::string& key) -> absl::StatusOr<int> {
    LS_RETURN_IF_ERROR(config.status());
    const Config text = config->Has("text_config") ? config->Section("text_config") : *config;
    const int value = text.Size(
        key == "num_experts" ? text.Spelling({key, "num_local_experts", "n_routed_experts"}) : key);
    LS_RETURN_IF_ERROR(config->status());
    return value;
  };
  return {tp_degree, variable};
}

absl::StatusOr<Program> ParseProgram(std::string_view text, const std::string& name,
                                     const Settings& settings) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (text.find('\0') != text.npos) {
    return Invalid("%s: holds NUL bytes, as UTF-16 does; save it as UTF-8", name);
  }
  Program program;
  Budget budget;
  const std::string_view start =
      text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  if (start.starts_with('[')) {
    return Invalid("%s: a list needs an object around it: {\"aoa_statements\": [...]}", name);
  }
  if (start.starts_with('{')) {
    LS_RETURN_IF_ERROR(WithContext(CheckKeys(text), name));
    LS_ASSIGN_OR_RETURN(const Config json, Config::Parse(text, name));
    if (!json.Has("aoa_statements")) json.Refuse("aoa_statements", "expected a list of strings");
    const std::vector<std::string> entries = json.Texts("aoa_statements");
    program.reverse = json.Flag("aoa_config_reverse", false);
    LS_RETURN_IF_ERROR(json.status());
    for (int i = 0; i < std::ssize(entries); ++i) {
      LS_RETURN_IF_ERROR(
          WithContext(Parser(entries[i], i, settings, budget).AppendTo(program), name));
    }
    return program;
  }
  LS_RETURN_IF_ERROR(WithContext(Parser(text, -1, settings, budget).AppendTo(program), name));
  if (program.statements.empty()) return Invalid("%s: holds no statement", name);
  return program;
}

absl::StatusOr<Program> ReadProgram(const std::filesystem::path& path, const Settings& settings) {
  LS_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  if (file->size() > kLargestFile) {
    return Invalid("%s: %d bytes, over the limit of %d for a mapping", file->shown_path(),
                   file->size(), kLargestFile);
  }
  LS_ASSIGN_OR_RETURN(const std::string text, file->ReadString(0, file->size()));
  return ParseProgram(text, file->shown_path(), settings);
}

}  // namespace lockstep::aoa
