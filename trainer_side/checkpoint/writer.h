// Takes the ranks through one save. docs/formats.md has the layout.
#pragma once

#include "sync/protocol/version.h"
#include "trainer_side/checkpoint/hf_export.h"
#include "trainer_side/checkpoint/resume_files.h"
#include "trainer_side/checkpoint/training_run.h"

namespace weightsync::trainer_side {

struct CheckpointLabel {
  std::string name;       // "step-N", if it is empty
  bool is_named = false;  // by the user, for this save alone
  std::optional<double> epoch;
  Metrics metrics;
  bool is_past_step = false;
};

struct SaveRequest {
  /// Only rank 0's count, and only it has a run.
  TrainingRun* run = nullptr;
  RunStart start;
  CheckpointLabel label;
  Sidecars sidecars;
  int64_t shard_bytes = 5'000'000'000;

  Version version;
  ResumeFiles state;
};

/// Collective: each rank writes its own pieces. `captured` is null if no weights are exported. The
/// checkpoint appears whole or not at all. Returns its path.
Path write_checkpoint(SocketGroup& socket_group, Disk& disk, const Captured* captured,
                      const SaveRequest& request, SnapshotReader& reader);

}  // namespace weightsync::trainer_side
