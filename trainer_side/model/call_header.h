// The collective that opens every call: it finds a rank that failed, or is out of step.
#pragma once

#include "trainer_side/model/pipeline_stages.h"

namespace weightsync::trainer_side {

/// Asks the framework for the model as it is now. Its memory must stay put during the call.
using Describe = std::function<Model()>;

/// What a rank is doing. It must be the same on all.
struct CallHeader {
  enum Call : int32_t { kConnect, kPublish, kSave, kClose, kFullTensors, kRelease, kExplain };
  Call call = kConnect;
  int32_t save = 0;
  int64_t step = 0;

  std::string text() const;
  bool operator==(const CallHeader&) const = default;
};

/// Sets of bits, of which each rank learns the union.
using Flags = std::array<uint64_t, 7>;

struct GlobalModel {
  Model model;
  std::vector<Positions> positions;  // of each rank
  /// Of all ranks' devices.
  std::string devices_hash;
  /// Of those, the model's structure and all ranks' positions and stated ranges.
  std::string layout_hash;
  Flags flags{};
};

/// What one call has learnt of the other ranks, so that the next need not ask again.
struct GlobalModelCache {
  PipelineStages stages;
  std::string configs_hash;  // of all ranks' configs, if they differ
  SharedConfig config;       // that all ranks use in that case
  std::string compared;      // the layout_hash for which the replicas were found equal
};

/// Collective. `describe` may be empty, for a call that needs no model.
GlobalModel exchange_call_header(Group& group, const CallHeader& header, const Describe& describe,
                                 const Flags& flags, GlobalModelCache* cache = nullptr);

/// Collective. Refuses replicas that differ, unless this layout has been compared before. It
/// precedes whatever makes one model of the ranks' parts. Resume state keeps each rank's own
/// values.
void compare_replicas(Group& group, const GlobalModel& global, GlobalModelCache* cache = nullptr);

}  // namespace weightsync::trainer_side
