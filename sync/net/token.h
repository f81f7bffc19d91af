// The bearer token that authorises control calls.
#pragma once

#include <string>
#include <string_view>

namespace weightsync {

/// The secret that lets a caller change an engine's weights. It cannot be printed by accident.
class Token {
 public:
  Token() = default;
  /// Returns the token `given`, or the one in WEIGHTSYNC_TOKEN if `given` is empty. Strips the
  /// white space and byte order mark that a file may have added. Throws if an HTTP header cannot
  /// carry the token.
  static Token from(std::string_view given);

  explicit operator bool() const { return !text_.empty(); }
  /// The value of an Authorization header.
  std::string header() const { return "Bearer " + text_; }
  bool is_in(std::string_view header) const;

 private:
  std::string text_;
};

/// Compares in a time that depends only on the length of `given`, so timing reveals nothing about
/// the secret.
bool is_same_secret(std::string_view given, std::string_view secret);

}  // namespace weightsync
