// Logging, for events that no call reports to its caller, such as an engine that missed a version.
// Messages at or above the level in WEIGHTSYNC_LOG go to standard error. Logging is thread-safe,
// and never waits for Python.
#pragma once

#include <string>
#include <string_view>

#include "sync/base/error.h"

namespace weightsync::log {

enum Level : uint8_t { kDebug, kInfo, kWarning };

void write(Level level, std::string_view message);

template <typename... Parts>
void debug(const Parts&... parts) {
  write(kDebug, cat(parts...));
}
template <typename... Parts>
void info(const Parts&... parts) {
  write(kInfo, cat(parts...));
}
template <typename... Parts>
void warning(const Parts&... parts) {
  write(kWarning, cat(parts...));
}

/// Sets the level that applies if WEIGHTSYNC_LOG is not set. It is kWarning at first.
void set_default_level(Level level);
/// Sends all later messages to this non-blocking pipe, each as a line that begins with the digit of
/// its level. A message is dropped if the pipe is full. The pipe must stay open.
void divert_to(int pipe);

}  // namespace weightsync::log

namespace weightsync {

/// Returns `text` with its control characters escaped, so that they cannot affect a terminal or a
/// log.
std::string printable(std::string_view text);

}  // namespace weightsync
