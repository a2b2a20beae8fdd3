#pragma once

namespace lockstep {

// The tokenizer class that transformers' AutoTokenizer registers for a family, if there is one.
struct RegisteredClass {
  const char* name = "";
  // It replaces any class that a folder without remote code names. That is so for the generic
  // class, and for transformers' MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS.
  bool overrides = false;
};

inline constexpr RegisteredClass kGenericTokenizer = {"TokenizersBackend", /*overrides=*/true};

}  // namespace lockstep
