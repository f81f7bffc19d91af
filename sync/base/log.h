// What no call returns, such as an engine that was left behind. Thread-safe, and it never waits for
// Python. It goes to standard error, from the level in WEIGHTSYNC_LOG on.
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

/// In place of kWarning, where WEIGHTSYNC_LOG is not set.
void set_default_level(Level level);
/// From now on, each message goes to this non-blocking pipe, as a line that begins with the digit
/// of its level. One that finds the pipe full is dropped. The pipe must stay open.
void divert_to(int pipe);

}  // namespace weightsync::log

namespace weightsync {

/// `text` with the control characters that would act on a terminal or a log spelt out.
std::string printable(std::string_view text);

}  // namespace weightsync
