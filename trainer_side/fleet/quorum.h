// How many engines must take a version, and how long the rest are waited for.
#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "sync/base/error.h"

namespace weightsync::trainer_side {

class Requirement {
 public:
  /// "all", a whole number, or a fraction such as "0.75".
  static Requirement named(const std::string& text);

  size_t of(size_t listed) const;

 private:
  std::optional<size_t> count_;
  double fraction_ = 1;
};

struct EngineFailure {
  std::string name;
  Error cause;
};

/// Why too few of the `listed` engines can take a version. It begins with an engine's name.
Error shortfall(const std::vector<EngineFailure>& absent, size_t listed, size_t required);

/// Asks one engine something, within a deadline of its own.
struct QuorumCall {
  std::function<void()> call;
  /// For how many seconds it is waited for once enough others have answered.
  double grace = 1;
};

/// Makes all calls at once. Returns what each threw, or null.
std::vector<std::exception_ptr> await_quorum(const std::vector<QuorumCall>& calls, size_t enough);
/// Whether that says that the call was cut short.
bool is_silence(const std::exception_ptr& failure);

}  // namespace weightsync::trainer_side
