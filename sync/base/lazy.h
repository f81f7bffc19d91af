// A value that is computed from its owner on first use.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

namespace weightsync {

/// Thread-safe. A copy starts without a value, as the value may refer to the old owner.
template <typename T>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy& /*other*/) noexcept {}
  Lazy& operator=(const Lazy& other) noexcept {
    if (this != &other) value_.reset();
    return *this;
  }
  ~Lazy() = default;

  /// If `compute` throws, the next call tries again.
  const T& get(const std::function<T()>& compute) const {
    const std::lock_guard lock(mutex_);
    if (!value_) value_.emplace(compute());
    return *value_;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::optional<T> value_;
};

}  // namespace weightsync
