// How the model is laid out over all ranks. That is worked out once, and kept until some rank's
// model changes.
#pragma once

#include "sync/base/lazy.h"
#include "trainer_side/model/call_header.h"
#include "trainer_side/model/model_source.h"
#include "trainer_side/model/pipeline_stages.h"
#include "trainer_side/model/shard_assignment.h"

namespace weightsync::trainer_side {

/// This rank's model, with the tensors of all pipeline stages, and every rank's position. From one
/// call to the next, only the addresses in `model` and its stream change.
struct GlobalModel {
  /// Unique in this process. What is compiled for one id may point into `model`.
  uint64_t id = 0;
  Model model;
  std::vector<Positions> positions;  // of each rank
  /// Hash of all ranks' device indices.
  std::string devices_hash;
  /// Hash of the devices, the model's structure, and all ranks' positions and stated shards.
  std::string layout_hash;
  std::string schema_key;  // of `model`
  Lazy<ShardAssignment> spread;

  /// Returns the assignment that spreads replicas over the ranks. Throws as ShardAssignment does.
  const ShardAssignment& assignment() const {
    return spread.get(
        [&] { return ShardAssignment(model, positions, ShardAssignment::kSpreadOverRanks); });
  }
};

/// Keeps a GlobalModel up to date. All ranks make the same calls on it, and all of them rebuild the
/// model if any rank's has changed.
class GlobalModelCache {
 public:
  /// Collective. Opens a call as exchange_call_header does, and brings `global` up to date. If any
  /// rank has a `refusal`, or cannot describe its model, all ranks throw that error.
  RankStatus open_call(Group& group, const CallHeader& header, const ModelSource& source,
                       RankStatus status = {}, std::exception_ptr refusal = nullptr);
  /// Valid from a successful `open_call` until the next one.
  const GlobalModel& global() const { return *global_; }
  void clear() { global_.reset(); }

  /// Collective. Throws if replicas differ, unless the model is as at the last comparison. Call it
  /// before combining the ranks' shards into one model. Resume state needs no such check, because
  /// it keeps each rank's own values.
  void compare_replicas(Group& group);

  /// What a rank tells the others of its model.
  struct RankModelSummary {
    Digest structure;
    Digest scaled;  // of the structure and the adapters' scales
    Digest config;
    Digest local;  // of the stated shards, and of which views are contiguous
    Positions positions{};
    int64_t gpu_index = -1;
    int64_t replacements = 0;  // changes of the fingerprint that leave `scaled` as it was

    bool operator==(const RankModelSummary&) const = default;
  };

 private:
  /// Visits the tensors that this rank holds, each with its index in the local model.
  void for_each_own(Model& model, const std::function<void(size_t, ModelTensor&)>& visit);
  /// Both methods update `model` for a local model with the same summary.
  void take_addresses(Model local, Model& model);
  void relocate(const AddressUpdate& refresh, Model& model);
  /// Collective.
  std::unique_ptr<GlobalModel> build(Group& group, Model local);
  void share_config(Group& group, const std::vector<RankModelSummary>& summaries, Model& model);

  std::unique_ptr<GlobalModel> global_;  // null after a call that failed
  RankModelSummary own_;
  bool has_stages_ = false;
  PipelineStages stages_;
  std::string configs_hash_;  // of all ranks' configs, if they differ
  SharedConfig config_;       // the merged config, if they differ
  std::string to_compare_;    // a hash of the layout and of all ranks' `replacements`
  std::string compared_;      // the value of that hash when the replicas were found equal
};

}  // namespace weightsync::trainer_side
