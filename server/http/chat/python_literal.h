#pragma once

#include <string>
#include <string_view>

namespace lockstep::http::chat {

// Some templates write an argument as Python prints it, such as True or ['a', None], and so do
// their models. This respells the strings and the three constants as JSON. It checks nothing else,
// so the result is JSON only if `text` was such a literal.
std::string PythonLiteralAsJson(std::string_view text);

}  // namespace lockstep::http::chat
