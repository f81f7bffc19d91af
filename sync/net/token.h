#pragma once

#include <string>
#include <string_view>

namespace weightsync {

/// The secret that lets a caller change an engine's weights. It cannot be printed by accident.
class Token {
 public:
  Token() = default;
  /// `given`, or if that is empty, WEIGHTSYNC_TOKEN. It drops the white space and byte order mark
  /// that a file may have put around it, and refuses what an HTTP header cannot carry.
  static Token from(std::string_view given);

  explicit operator bool() const { return !text_.empty(); }
  /// The value of an Authorization header.
  std::string header() const { return "Bearer " + text_; }
  bool is_in(std::string_view header) const;

 private:
  std::string text_;
};

/// Its time depends on the length of `given` alone.
bool is_same_secret(std::string_view given, std::string_view secret);

}  // namespace weightsync
