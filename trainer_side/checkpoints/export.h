// A captured version as the files of a Hugging Face folder. docs/formats.md has the layout.
#pragma once

#include <set>

#include "sync/record.h"
#include "sync/safetensors.h"
#include "sync/snapshot_reader.h"
#include "trainer_side/checkpoints/scribe.h"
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
  bool is_trainable_only = false;
};

/// Refuses a path that leaves the checkpoint, or that one of its own files may have.
void require_sidecar_names(const std::map<std::string, std::string>& files);

/// Every rank works out the same one.
class Export {
 public:
  Export(const Captured& captured, const Sidecars& sidecars, int64_t shard_bytes);

  void describe_in(Record& record) const;
  /// Empty unless it is a whole model.
  std::string index() const;
  void create_files(Disk& disk, const Path& draft) const;
  /// Collective, if the version has no snapshot.
  void write_pieces(Scribe& scribe, SnapshotReader& reader) const;

 private:
  struct Shard {
    std::string name;
    std::string header;
    std::vector<StoredTensor> tensors;
    std::vector<size_t> places;  // of those, in tensors_
  };
  void plan_shards(const std::set<std::string>& tied, int64_t limit);

  const Captured& captured_;
  std::string kind_;
  // The version's tensors that are not kept, under the names that they are stored by.
  Manifest tensors_;
  std::vector<std::string> digests_;
  std::vector<size_t> targets_;  // in the version
  std::vector<Shard> shards_;
};

}  // namespace weightsync::trainer_side
