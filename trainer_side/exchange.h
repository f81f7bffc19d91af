#pragma once

#include "trainer_side/group.h"

namespace weightsync {

/// Completes memory of which each rank has filled some parts, through buffers of bounded size.
class Exchange {
 public:
  /// For each rank, the places in this process that take its parts, in one order on all ranks.
  using Parts = std::vector<std::vector<std::span<std::byte>>>;

  explicit Exchange(Group& group, int64_t bucket_bytes = 8 << 20)
      : group_(group), bucket_bytes_(bucket_bytes) {}

  /// Collective.
  void complete(const Parts& parts);

 private:
  Group& group_;
  int64_t bucket_bytes_;
  std::vector<std::byte> mine_;
  std::vector<std::byte> all_;
};

}  // namespace weightsync
