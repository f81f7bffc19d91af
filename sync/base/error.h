#pragma once

#include <cerrno>
#include <exception>
#include <sstream>
#include <string>
#include <system_error>

#include "weightsync/error.h"

namespace weightsync {

/// Joins anything that a stream prints.
template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// `cause` behind `context`. It keeps the kind that it has, or else takes `kind`.
inline Error restated(const std::exception& cause, const std::string& context = "",
                      Error::Kind kind = Error::kOther) {
  const auto* ours = dynamic_cast<const Error*>(&cause);
  return {ours != nullptr && ours->kind() != Error::kOther ? ours->kind() : kind,
          context + cause.what()};
}

inline Error error_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return restated(error);
  }
}

/// The failure of the system call that has just set errno.
template <typename... Parts>
Error system_failure(const Parts&... operation) {
  const int code = errno;
  return Error(cat(operation..., ": ", std::generic_category().message(code)));
}

}  // namespace weightsync
