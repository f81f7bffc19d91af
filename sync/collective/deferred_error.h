// Defers a rank's error until the ranks can report it together.
#pragma once

#include <exception>
#include <functional>

namespace weightsync {

/// Runs `step` unless `failure` is already set, and stores any exception in `failure`. The rank
/// must not throw yet, because the other ranks still expect it in their collectives.
inline void attempt(std::exception_ptr& failure, const std::function<void()>& step) {
  try {
    if (!failure) step();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
}

}  // namespace weightsync
