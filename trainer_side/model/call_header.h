// The all-reduce that opens every call. It detects a rank that is in another call.
#pragma once

#include "sync/collective/group.h"
#include "trainer_side/model/rank_status.h"

namespace weightsync::trainer_side {

/// The call that a rank is making. It must be the same on all ranks.
struct CallHeader {
  enum Call : int32_t { kConnect, kPublish, kSave, kClose, kFullTensors, kRelease, kExplain };
  Call call = kConnect;
  int32_t save = 0;
  int64_t step = 0;

  std::string text() const;
  bool operator==(const CallHeader&) const = default;
};

/// Collective. Returns the ranks' combined status. Its cost does not depend on the model. If any
/// rank has a `refusal`, all ranks throw that error, whether or not their headers are equal.
RankStatus exchange_call_header(Group& group, const CallHeader& header, const RankStatus& status,
                                const std::exception_ptr& refusal = nullptr);

/// Collective. If any rank has a `refusal`, all ranks throw the lowest rank's, and name that rank.
void throw_if_any_refuses(Group& group, const std::exception_ptr& refusal);

}  // namespace weightsync::trainer_side
