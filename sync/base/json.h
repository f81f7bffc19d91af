// Parsing and printing of JSON that may be malformed, and the JSON format of errors.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "sync/base/error.h"

/// An empty optional is null in JSON.
template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& out, const std::optional<T>& value) {
    out = value ? json(*value) : json();
  }
  static void from_json(const json& in, std::optional<T>& value) {
    value = in.is_null() ? std::nullopt : std::optional<T>(in.get<T>());
  }
};

namespace weightsync {

using Json = nlohmann::json;

/// Parses `text`, skipping a byte order mark. Throws if it nests deeper than 64 levels. Error
/// messages begin with `what`.
Json parse_json(std::string_view text, std::string_view what);
/// Like `parse_json`, but also accepts Infinity and NaN as Python writes them.
Json parse_python_json(std::string_view text, std::string_view what);

/// The size of the value that parsing a text would build. `measure_json` finds it without parsing,
/// so the text need not be valid.
struct JsonSize {
  size_t values = 1;
  size_t objects = 0;
  size_t bytes_parsed = 0;  // an upper estimate of the memory that `parse_json` needs at its peak
};
JsonSize measure_json(std::string_view text);

/// Serialises `value`. It never fails, because bytes that are not UTF-8 are replaced.
std::string dump_json(const Json& value, int indent = -1);

/// Every error travels between processes as {"error": {"type": ..., "message": ...}}. These
/// functions write, recognise and read that format.
Json error_json(const std::exception& error);
bool is_error(const Json& message);
Error error_in(const Json& message);

/// Calls `visit` for each character outside the strings of a JSON text, which need not be valid.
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
