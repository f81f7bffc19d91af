// Reduces the ranks' partial digests to whole tensors' digests, and refuses non-finite values.
#pragma once

#include "sync/collective/socket_group.h"
#include "trainer_side/capture/copies.h"

namespace weightsync::trainer_side {

/// Checks successive captures of one model. It remembers the first digest of each buffer.
class DigestReducer {
 public:
  /// Collective. Returns the whole tensors' digests. Refuses NaN, infinity and copies that differ
  /// from their originals, and throws any rank's failure.
  Digests operator()(SocketGroup& group, const Manifest& manifest,
                     const CpuCapturer::Result& result, const ReplicaCopies& copies = {});

  using ByName = std::map<std::pair<std::string, DType>, Digest>;

 private:
  ByName first_digests_;  // of each buffer
};

}  // namespace weightsync::trainer_side
