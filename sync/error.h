#pragma once

#include <cerrno>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace weightsync {

/// Joins anything that a stream prints.
template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Every failure that weightsync reports. The kind survives the trip to another process, and picks
/// the Python exception.
class Error : public std::runtime_error {
 public:
  enum Kind : uint8_t { kOther, kMismatch, kNonFinite, kEngine, kFenced, kCheckpoint };

  explicit Error(const std::string& message) : Error(kOther, message) {}
  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  /// `cause` behind `context`. It keeps the kind that it has, or else takes `kind`.
  static Error from(const std::exception& cause, const std::string& context = "",
                    Kind kind = kOther) {
    const auto* ours = dynamic_cast<const Error*>(&cause);
    return {ours != nullptr && ours->kind_ != kOther ? ours->kind_ : kind, context + cause.what()};
  }

  /// The failure of the system call that has just set errno.
  template <typename... Parts>
  static Error system(const Parts&... operation) {
    const int code = errno;
    return Error(cat(operation..., ": ", std::generic_category().message(code)));
  }

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace weightsync
