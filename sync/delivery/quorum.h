// How many engines must accept a version, and how long to wait for the other engines.
#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "sync/base/error.h"

namespace weightsync {

/// The `require` option of a publisher or a relay.
class Requirement {
 public:
  /// Parses "all", a whole number, or a fraction such as "0.75".
  static Requirement named(const std::string& text);

  /// Returns how many of the `listed` engines are required.
  size_t of(size_t listed) const;
  const std::string& text() const { return text_; }

 private:
  std::string text_ = "all";
  std::optional<size_t> count_;
  double fraction_ = 1;
};

struct EngineFailure {
  std::string name;
  Error cause;
};

/// Returns the error for when too few of the `listed` engines can accept a version. The message
/// begins with an engine's name.
Error shortfall(std::vector<EngineFailure> absent, size_t listed, size_t required);

/// A call to one engine. The call must enforce its own deadline.
struct QuorumCall {
  std::function<void()> call;
  /// How many more seconds to wait for this call once enough other calls have succeeded.
  double grace = 1;
};

/// Makes all calls in parallel. Once `enough` have succeeded, each remaining call is interrupted
/// after its grace period. Returns what each call threw, or null.
std::vector<std::exception_ptr> await_quorum(const std::vector<QuorumCall>& calls, size_t enough);
/// Returns whether a failure from `await_quorum` means that the call was interrupted unanswered.
bool is_silence(const std::exception_ptr& failure);

}  // namespace weightsync
