// Parsing and printing of JSON that may be malformed, and the JSON format of errors.
#pragma once

// The library would cast any number to an enum, so each enum needs a conversion of its own.
#define JSON_DISABLE_ENUM_SERIALIZATION 1

#include <cmath>
#include <concepts>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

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

/// An integer is read only from a number that it can hold exactly. The library would cast any
/// number, which drops a fraction, wraps around, or is undefined. Send bytes as `uint8_t`: `char`
/// does not compile here, as its range differs between x86 and Arm.
template <std::integral T>
  requires(!std::same_as<T, bool>)
struct nlohmann::adl_serializer<T> {
  static void to_json(json& out, T value) { nlohmann::to_json(out, value); }
  static void from_json(const json& in, T& value) {
    if (in.is_number() && !fits(in)) {
      throw json::out_of_range::create(406,
                                       weightsync::cat(in.dump(), " is not a whole number from ",
                                                       +Limits::min(), " to ", +Limits::max()),
                                       &in);
    }
    nlohmann::from_json(in, value);
  }

 private:
  using Limits = std::numeric_limits<T>;

  static bool fits(const json& number) {
    if (number.is_number_unsigned())
      return std::in_range<T>(number.get_ref<const json::number_unsigned_t&>());
    if (number.is_number_integer())
      return std::in_range<T>(number.get_ref<const json::number_integer_t&>());
    const double real = number.get_ref<const json::number_float_t&>();
    // A double cannot hold the largest 64-bit integer, but it can hold the power of two above it.
    return real == std::trunc(real) && real >= static_cast<double>(Limits::min()) &&
           real < std::ldexp(1.0, Limits::digits);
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
