// Which checkpoints are no longer wanted. A pure function.
#pragma once

#include <functional>

#include "sync/run_folder.h"

namespace weightsync::trainer_side {

/// If all three counts are 0, everything is kept.
struct Retention {
  int64_t last = 0;
  int64_t every = 0;  // steps
  int64_t best = 0;
  std::string metric;
  bool higher_is_better = false;

  bool keeps_all() const { return last == 0 && every == 0 && best == 0; }
};

/// `all` are in order, and have records. Never among the result: the newest, one that the user has
/// named, copied or linked to, the newest that is intact, and the newest that is intact and has
/// resume state. `is_intact` is asked as seldom as can be.
std::vector<Listed> surplus_of(std::vector<Listed> all, const Retention& retention,
                               const std::function<bool(const Listed&)>& is_intact);

}  // namespace weightsync::trainer_side
