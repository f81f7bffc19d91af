// Writes one checkpoint from all ranks. docs/formats.md has the layout.
#pragma once

#include "sync/protocol/version.h"
#include "trainer_side/checkpoint/hf_export.h"
#include "trainer_side/checkpoint/resume_files.h"
#include "trainer_side/checkpoint/training_run.h"

namespace weightsync::trainer_side {

/// The name of a checkpoint, and what its metadata says about training.
struct CheckpointLabel {
  std::string name;       // "step-N", if it is empty
  bool is_named = false;  // whether the user named this one save
  std::optional<double> epoch;
  Metrics metrics;
  /// Whether the model has changed since its step, so that the checkpoint cannot be resumed.
  bool is_past_step = false;
};

struct SaveRequest {
  /// Only rank 0's values of the next five fields are used. `run` is null on the other ranks.
  TrainingRun* run = nullptr;
  RunStart start;
  CheckpointLabel label;
  Sidecars sidecars;
  int64_t shard_bytes = 5'000'000'000;

  Version version;
  ResumeFiles state;
};

/// Collective. Writes a checkpoint, and returns its path. Each rank writes its own shards.
/// `captured` is null if no weights are exported. The checkpoint appears whole or not at all.
Path write_checkpoint(SocketGroup& socket_group, Disk& disk, const HeldVersion* captured,
                      const SaveRequest& request, SnapshotReader& reader);

}  // namespace weightsync::trainer_side
