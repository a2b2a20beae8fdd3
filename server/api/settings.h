// How a setting is read from its flag and its environment variable. options.cc lists the settings.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <functional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/environment.h"
#include "base/status.h"

namespace lockstep::flags {

// Empty means unset. An env file saved on Windows leaves a carriage return behind.
inline std::optional<std::string> Variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  std::string trimmed(absl::StripAsciiWhitespace(value != nullptr ? value : ""));
  if (trimmed.empty() || IsServiceLink(name, trimmed)) return std::nullopt;
  return trimmed;
}

// What a setting accepts. `take` stores the value, and returns false for any other text.
struct Kind {
  std::string placeholder;  // empty for a switch
  std::string expected;
  std::function<bool(const std::string&)> take;
};

template <typename T>
Kind Switch(T& target) {
  return {"", "1 or 0, true or false, on or off, yes or no", [&target](const std::string& text) {
            const std::string word = absl::AsciiStrToLower(text);
            const bool on = word == "1" || word == "true" || word == "on" || word == "yes";
            target = on;
            return on || word == "0" || word == "false" || word == "off" || word == "no";
          }};
}

template <typename T>
Kind Integer(T& target, int lowest, int highest) {
  return {"N", absl::StrFormat("an integer from %d to %d", lowest, highest),
          [=, &target](const std::string& text) {
            int value = 0;
            const bool parsed = absl::SimpleAtoi(text, &value);
            target = value;
            return parsed && value >= lowest && value <= highest;
          }};
}

inline Kind Fraction(double& target) {
  return {"X", "a number above 0, up to 1", [&target](const std::string& text) {
            return absl::SimpleAtod(text, &target) && target > 0 && target <= 1;
          }};
}

inline Kind Text(const char* placeholder, std::string& target) {
  return {placeholder, "some text", [&target](const std::string& text) {
            target = text;
            return !text.empty();
          }};
}

template <typename T>
Kind Choice(T& target, std::vector<std::pair<std::string, T>> choices) {
  const std::string names = absl::StrJoin(
      choices, "|", [](std::string* out, const auto& choice) { *out += choice.first; });
  return {names, names, [choices = std::move(choices), &target](const std::string& text) {
            for (const auto& [name, value] : choices) {
              if (name != absl::AsciiStrToLower(text)) continue;
              target = value;
              return true;
            }
            return false;
          }};
}

inline absl::Status Take(const Kind& kind, const std::string& source,
                         const std::optional<std::string>& text) {
  if (!text || kind.take(*text)) return absl::OkStatus();
  return Invalid("%s is %s; expected %s", source, Quoted(*text), kind.expected);
}

// CLI11 splits the command line and writes the help. Values are parsed here, so that a flag and
// its variable accept the same words, and a bad variable is never passed over.
class Settings {
 public:
  explicit Settings(CLI::App& app) : app_(app) {}

  void Group(std::string group) { group_ = std::move(group); }

  // `names` is "--name" or "--name,--alias".
  void Add(const std::string& names, Kind kind, const std::string& help) {
    CLI::Option* option = app_.add_option(names)->description(help)->group(group_);
    if (kind.placeholder.empty()) option->expected(0, 1)->default_str("true");
    option->option_text(kind.placeholder.empty() ? "[=false]" : kind.placeholder)->take_last();
    settings_.push_back({option, std::move(kind)});
  }

  // Variables first, so that flags win.
  absl::Status Resolve() const {
    for (const auto& [option, kind] : settings_) {
      const std::vector<std::string>& names = option->get_lnames();
      for (auto name = names.rbegin(); name != names.rend(); ++name) {
        const std::string variable = VariableOf(*name);
        LS_RETURN_IF_ERROR(Take(kind, variable, Variable(variable)));
      }
      for (const std::string& text : option->results()) {
        LS_RETURN_IF_ERROR(Take(kind, "--" + names.front(), text));
      }
    }
    return absl::OkStatus();
  }

  // Fails at a misspelt one, which would leave the daemon open, or at another precision.
  absl::StatusOr<std::vector<std::string>> UnknownVariables() const {
    // All but the first are the client's and the build's.
    std::set<std::string> known = {"FD_ENABLE_RL",  "LOCKSTEP_SERVER", "LOCKSTEP_TLS_CA_FILE",
                                   "LOCKSTEP_CUDA", "LOCKSTEP_WERROR", "LOCKSTEP_BUILD_DIR"};
    for (const auto& [option, kind] : settings_) {
      for (const std::string& name : option->get_lnames()) known.insert(VariableOf(name));
    }
    constexpr std::string_view kChangeResults[] = {"FP32",  "FP16",    "BF16",      "FLOAT",
                                                   "DTYPE", "QUANT",   "PRECISION", "_RL_",
                                                   "_AOA_", "LOGPROB", "ARITH"};
    return CheckVariables(known, kChangeResults);
  }

 private:
  static std::string VariableOf(const std::string& flag) {
    return "LOCKSTEP_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}}));
  }

  CLI::App& app_;
  std::string group_;
  std::vector<std::pair<CLI::Option*, Kind>> settings_;
};

}  // namespace lockstep::flags
