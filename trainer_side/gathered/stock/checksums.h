// Uses a stock engine's own checksums to detect that it reported success but loaded nothing. The
// engine stalls while it hashes its weights, so the check stops once it has seen them change.
#pragma once

#include "trainer_side/gathered/stock/server.h"

namespace weightsync::trainer_side::stock {

/// The checksums that an engine may report for a few tensors, one for each dtype. The tensors are
/// ones that engines neither shard nor transform.
using Samples = std::map<std::string, std::vector<std::string>>;

bool is_worth_sampling(const TensorInfo& info);
void add_sample(Samples& samples, const TensorInfo& info, std::span<std::byte> bytes);

/// Call `before` and `after` around each load. The check is due until the checksums have changed,
/// or two different versions have been loaded.
class ChecksumCheck {
 public:
  bool is_due() const { return is_due_; }
  void before(const Server& server, Deadline deadline);
  const Checksums& found() const { return found_; }
  /// Throws if the checksums are unchanged although the weights must have changed.
  void after(const Server& server, const std::string& digest, const Samples& samples,
             Deadline deadline);

 private:
  bool is_due_ = true;
  Checksums found_;
  std::string digest_;  // of the version that `found_` belongs to
};

}  // namespace weightsync::trainer_side::stock
