// Writes a captured version as a Hugging Face folder. docs/formats.md has the layout.
#pragma once

#include <map>
#include <set>

#include "sync/file.h"
#include "sync/protocol.h"
#include "sync/snapshot_reader.h"
#include "trainer_side/snapshots.h"

namespace weightsync::trainer_side {

/// What the framework adds to the weights.
struct Sidecars {
  /// By path within the checkpoint: the config, the tokenizer.
  std::map<std::string, std::string> files;
  /// Names that the loader restores by tying. Other tied names are stored in full.
  std::set<std::string> tied;
  /// If only an adapter is saved: the name that each of its tensors has in the file.
  std::map<std::string, std::string> adapter_names;
};

/// Refuses a path that leaves the checkpoint, or that one of its own files may have.
void require_sidecar_names(const std::map<std::string, std::string>& files);

struct SaveRequest {
  Path folder;  // of all checkpoints
  Version version;
  Sidecars sidecars;
  int64_t shard_bytes = 5'000'000'000;
};

/// Collective: each rank writes its own pieces, and only rank 0's folder and sidecars count. The
/// checkpoint appears whole or not at all. Returns its path.
Path write_checkpoint(Group& group, const Captured& captured, const SaveRequest& request,
                      SnapshotReader& reader);

}  // namespace weightsync::trainer_side
