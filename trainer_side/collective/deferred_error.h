#pragma once

#include <exception>
#include <functional>

namespace weightsync::trainer_side {

/// Runs `step` unless there has been a failure, and keeps the one that it throws. The other ranks
/// still expect this one in their collectives.
inline void attempt(std::exception_ptr& failure, const std::function<void()>& step) {
  try {
    if (!failure) step();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
}

}  // namespace weightsync::trainer_side
