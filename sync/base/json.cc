#include "sync/base/json.h"

#include <array>

namespace weightsync {
namespace {

// In the order of Error::Kind.
constexpr std::array<std::string_view, 7> kKinds{"error",  "mismatch",   "non_finite", "engine",
                                                 "fenced", "checkpoint", "store"};

// Copying and printing a Json value are recursive, so the depth is checked before parsing.
bool nests_too_deep(std::string_view text) {
  constexpr int kDeepest = 64;
  int depth = 0;
  int deepest = 0;
  for_each_unquoted(text, [&](char c) {
    if (c == '[' || c == '{') deepest = std::max(deepest, ++depth);
    if (c == ']' || c == '}') --depth;
  });
  return deepest > kDeepest;
}

}  // namespace

namespace {

// Python writes infinities and NaN as bare words, which JSON lacks. transformers 5 writes them as
// objects, and so does this function.
std::string with_floats_as_objects(std::string_view text) {
  std::string rewritten;
  bool is_quoted = false;
  while (!text.empty()) {
    size_t length = is_quoted && text[0] == '\\' ? 2 : 1;
    if (text[0] == '"') is_quoted = !is_quoted;
    std::string piece(text.substr(0, length));
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (is_quoted || !text.starts_with(word)) continue;
      length = word.size();
      piece = cat(R"({"__float__":")", word, R"("})");
    }
    rewritten += piece;
    text.remove_prefix(std::min(length, text.size()));
  }
  return rewritten;
}

}  // namespace

Json parse_python_json(std::string_view text, std::string_view what) {
  return parse_json(with_floats_as_objects(text), what);
}

Json parse_json(std::string_view text, std::string_view what) {
  if (nests_too_deep(text)) throw Error(cat(what, " nests deeper than 64 levels"));
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw Error(cat(what, " is not valid JSON: ", message.substr(message.find("] ") + 2, 200)));
  }
}

JsonSize measure_json(std::string_view text) {
  JsonSize size{.bytes_parsed = text.size()};
  // The parser keeps a copy of what it has read since the last string began, and makes more copies
  // for an error, in which each control character takes 8 bytes.
  size_t buffered = 0;
  size_t longest = 0;
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    longest = std::max(longest, buffered += static_cast<unsigned char>(c) < ' ' ? 8 : 1);
    if (c == '"') {
      is_quoted = !is_quoted;
      if (is_quoted) buffered = 0;
      size.bytes_parsed += 32;
    } else if (is_quoted) {
      if (c == '\\') ++i, ++buffered;
    } else if (c == '{' || c == '[' || c == ',') {
      size.values += 1;
      size.objects += c == '{' ? 1 : 0;
      // A growing array briefly takes three times the memory of its elements.
      size.bytes_parsed += c == ',' ? 48 : 64;
    } else if (c == ':') {
      size.bytes_parsed += 32;
    }
  }
  size.bytes_parsed += 8 * longest;
  return size;
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json error_json(const std::exception& error) {
  return {{"error", {{"type", kKinds[restated(error).kind()]}, {"message", error.what()}}}};
}

bool is_error(const Json& message) {
  if (!message.contains("error")) return false;
  const Json& error = message["error"];
  return error.contains("type") && error["type"].is_string() && error.contains("message") &&
         error["message"].is_string();
}

Error error_in(const Json& message) {
  const Json& error = message.at("error");
  const auto* kind = std::ranges::find(kKinds, error.at("type").get<std::string>());
  return {kind == kKinds.end() ? Error::kOther : static_cast<Error::Kind>(kind - kKinds.begin()),
          error.at("message")};
}

}  // namespace weightsync
