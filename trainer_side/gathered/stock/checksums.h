// Finds an engine that answers "success" and has loaded nothing, by its own checksums. They stop it
// for as long as hashing its weights takes, so they are asked for only until the version changes.
#pragma once

#include "trainer_side/gathered/stock/server.h"

namespace weightsync::trainer_side::stock {

/// For a few tensors that engines hold whole and as they came: the checksums that they may have.
using Samples = std::map<std::string, std::vector<std::string>>;

bool is_worth_sampling(const TensorInfo& info);
void add_sample(Samples& samples, const TensorInfo& info, std::span<std::byte> bytes);

class ChecksumCheck {
 public:
  bool is_due() const { return is_due_; }
  void before(const Server& server, Deadline deadline);
  const Checksums& found() const { return found_; }
  /// Throws if nothing has changed, and something must have.
  void after(const Server& server, const std::string& digest, const Samples& samples,
             Deadline deadline);

 private:
  bool is_due_ = true;
  Checksums found_;
  std::string digest_;  // of the version that has those
};

}  // namespace weightsync::trainer_side::stock
