// Writes a captured version as the files of a Hugging Face folder. docs/formats.md has the layout.
#pragma once

#include <set>

#include "sync/checkpoint/reader.h"
#include "sync/checkpoint/safetensors.h"
#include "sync/transport/snapshot_reader.h"
#include "trainer_side/capture/snapshot_capture.h"
#include "trainer_side/checkpoint/shard_writer.h"

namespace weightsync::trainer_side {

/// Tensors that the trainer does not hold, which are copied from the folder that its model came
/// from. Only rank 0 has the views, which are contiguous and on the host.
struct CopiedTensors {
  Manifest tensors;
  std::vector<TensorView> views;
  std::shared_ptr<void> lease;  // keeps the views' memory alive
  Digests digests;              // filled in by `write_checkpoint`
};

/// What the framework adds to the weights.
struct Sidecars {
  /// The contents of files such as the config and the tokenizer, by path within the checkpoint.
  std::map<std::string, std::string> files;
  /// Names that the loader restores by tying. Other tied names are stored in full.
  std::set<std::string> tied;
  /// If only an adapter is saved: the name that each of its tensors has in the file.
  std::map<std::string, std::string> adapter_names;
  bool is_trainable_only = false;
  std::string stem = kModelStem;
  /// Names of tensors that are not part of the model, and go into kExtraFile.
  std::set<std::string> extra;
  CopiedTensors copied;
};

/// Throws for a path that leads out of the checkpoint, or may clash with the checkpoint's own
/// files.
void require_sidecar_names(const std::map<std::string, std::string>& files);

/// Returns what a loader needs to serve an adapter by its own means (see StageRequest::adapter), or
/// null if the sidecars are not an adapter's.
Json adapter_for_loader(const Sidecars& sidecars);

/// Lays out the weight files. Every rank computes the same layout, and writes its own shards.
class HfExport {
 public:
  struct WeightFile {
    std::string name;
    std::string header;
    std::vector<StoredTensor> tensors;
    std::vector<size_t> indices;  // of each tensor among those of the export
  };

  HfExport(const HeldVersion& captured, const Sidecars& sidecars, int64_t shard_bytes);
  /// Collective. Only rank 0's `sidecars` and `shard_bytes` are used.
  static HfExport on_all_ranks(Group& group, const HeldVersion& captured, const Sidecars& sidecars,
                               int64_t shard_bytes);

  const std::vector<WeightFile>& files() const { return files_; }
  /// Returns the manifest index of one of the export's tensors, unless it is a copied tensor.
  std::optional<size_t> target_of(size_t index) const {
    return index < targets_.size() ? std::optional(targets_[index]) : std::nullopt;
  }
  /// On rank 0: the values of a copied tensor.
  const std::byte* copied_data(size_t index) const {
    return copied_.views.at(index - targets_.size()).data;
  }

  /// Adds the tensors, their digests and the files' checksums to `metadata`.
  void describe_in(CheckpointMetadata& metadata) const;
  /// Returns the index file's name and contents. There is no index unless a whole model is saved.
  std::map<std::string, std::string> index() const;
  void create_files(Disk& disk, const Path& draft) const;
  /// Writes this rank's shards. Collective if the version has no snapshot.
  void write_pieces(ShardWriter& shard_writer, SnapshotReader& reader) const;

 private:
  void plan_files(const Sidecars& sidecars, int64_t limit);
  std::string name_of_file(size_t index) const;
  void write_copied(ShardWriter& shard_writer) const;

  const HeldVersion& captured_;
  std::string kind_;
  std::string stem_;
  CopiedTensors copied_;
  // The version's tensors without those marked `is_kept`, under their stored names, followed by the
  // copied tensors.
  Manifest tensors_;
  Digests digests_;
  std::vector<size_t> targets_;  // the manifest index of each tensor that is not copied
  std::vector<WeightFile> files_;
};

}  // namespace weightsync::trainer_side
