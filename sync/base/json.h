#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "sync/base/error.h"

namespace weightsync {

using Json = nlohmann::json;

/// Skips a byte order mark, and refuses nesting deeper than 64. Errors begin with `what`.
Json parse_json(std::string_view text, std::string_view what);
/// Likewise, for JSON as Python writes it, with Infinity and NaN.
Json parse_python_json(std::string_view text, std::string_view what);

/// What parsing a text would build. It is found without parsing, and the text need not be valid.
struct JsonSize {
  size_t values = 1;
  size_t objects = 0;
  size_t bytes_parsed = 0;  // an upper estimate of the memory that `parse_json` needs at its peak
};
JsonSize measure_json(std::string_view text);

/// Never fails: bytes that are not UTF-8 are replaced.
std::string dump_json(const Json& value, int indent = -1);

/// {"error": {"type": ..., "message": ...}}, the form of every failure between processes.
Json error_json(const std::exception& error);
bool is_error(const Json& message);
Error error_in(const Json& message);

/// Visits what lies outside the strings of JSON text, which need not be valid.
template <typename Visit>
void for_each_unquoted(std::string_view text, const Visit& visit) {
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quoted && c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted) visit(c);
  }
}

}  // namespace weightsync
