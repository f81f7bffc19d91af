// The all-gather that opens every call. It detects a rank that has failed or is in another call,
// and tells each rank how the model is laid out over all ranks.
#pragma once

#include "trainer_side/model/pipeline_stages.h"
#include "trainer_side/model/rank_status.h"

namespace weightsync::trainer_side {

/// Asks the framework for the model as it is now. The model's memory must not move during the call.
using Describe = std::function<Model()>;

/// The call that a rank is making. It must be the same on all ranks.
struct CallHeader {
  enum Call : int32_t { kConnect, kPublish, kSave, kClose, kFullTensors, kRelease, kExplain };
  Call call = kConnect;
  int32_t save = 0;
  int64_t step = 0;

  std::string text() const;
  bool operator==(const CallHeader&) const = default;
};

/// This rank's model, with the tensors of all pipeline stages, and every rank's position.
struct GlobalModel {
  Model model;
  std::vector<Positions> positions;  // of each rank
  /// Hash of all ranks' device indices.
  std::string devices_hash;
  /// Hash of the devices, the model's structure, and all ranks' positions and stated ranges.
  std::string layout_hash;
  std::string schema_key;  // of `model`
  RankStatus status;       // of all ranks, combined
};

/// What one call has learnt about the other ranks, so that the next call need not exchange it
/// again.
struct GlobalModelCache {
  PipelineStages stages;
  std::string configs_hash;  // of all ranks' configs, if they differ
  SharedConfig config;       // the merged config, if they differ
  std::string compared;      // the layout_hash for which the replicas were found equal
};

/// Collective. `describe` may be empty, for a call that needs no model.
GlobalModel exchange_call_header(Group& group, const CallHeader& header, const Describe& describe,
                                 const RankStatus& status, GlobalModelCache* cache = nullptr);

/// Collective. Throws if replicas differ, unless this layout has been compared before. Call it
/// before combining the ranks' shards into one model. Resume state needs no such check, because it
/// keeps each rank's own values.
void compare_replicas(Group& group, const GlobalModel& global, GlobalModelCache* cache = nullptr);

}  // namespace weightsync::trainer_side
