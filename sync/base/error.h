// Functions that build an Error and its message.
#pragma once

#include <cerrno>
#include <exception>
#include <sstream>
#include <string>
#include <system_error>

#include "weightsync/error.h"

namespace weightsync {

/// A device of this process has failed. Its peers see only a closed connection, so this error must
/// reach the user in place of theirs.
class DeviceFailure : public Error {
 public:
  using Error::Error;
};

/// Concatenates any values that an ostream can print.
template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Returns an Error whose message is `context` followed by the message of `cause`. It has the kind
/// of `cause`, or `kind` if `cause` has no specific kind.
inline Error restated(const std::exception& cause, const std::string& context = "",
                      Error::Kind kind = Error::kOther) {
  const auto* typed = dynamic_cast<const Error*>(&cause);
  return {typed != nullptr && typed->kind() != Error::kOther ? typed->kind() : kind,
          context + cause.what()};
}

inline Error error_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return restated(error);
  }
}

/// Returns the Error for the system call that has just set errno.
template <typename... Parts>
Error system_failure(const Parts&... operation) {
  const int code = errno;
  return Error(cat(operation..., ": ", std::generic_category().message(code)));
}

}  // namespace weightsync
