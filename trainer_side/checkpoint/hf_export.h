// A captured version as the files of a Hugging Face folder. docs/formats.md has the layout.
#pragma once

#include <set>

#include "sync/checkpoint/reader.h"
#include "sync/checkpoint/safetensors.h"
#include "sync/transport/snapshot_reader.h"
#include "trainer_side/capture/snapshot_pool.h"
#include "trainer_side/checkpoint/shard_writer.h"

namespace weightsync::trainer_side {

/// Tensors that the trainer does not hold, which are copied from the folder that its model came
/// from. Only rank 0 has the views, which are contiguous and on the host.
struct CopiedTensors {
  Manifest tensors;
  std::vector<TensorView> views;
  std::shared_ptr<void> lease;       // on the views' memory
  std::vector<std::string> digests;  // which the writer fills in
};

/// What the framework adds to the weights.
struct Sidecars {
  /// By path within the checkpoint: the config, the tokenizer.
  std::map<std::string, std::string> files;
  /// Names that the loader restores by tying. Other tied names are stored in full.
  std::set<std::string> tied;
  /// If only an adapter is saved: the name that each of its tensors has in the file.
  std::map<std::string, std::string> adapter_names;
  bool is_trainable_only = false;
  std::string stem = kModelStem;
  /// Names of tensors that are no part of the model, and go into kExtraFile.
  std::set<std::string> extra;
  CopiedTensors carried;
};

/// Refuses a path that leaves the checkpoint, or that one of its own files may have.
void require_sidecar_names(const std::map<std::string, std::string>& files);

/// Every rank works out the same one.
class HfExport {
 public:
  HfExport(const Captured& captured, const Sidecars& sidecars, int64_t shard_bytes);

  void describe_in(CheckpointMetadata& record) const;
  /// The index file, by its name. There is none unless a whole model is saved.
  std::map<std::string, std::string> index() const;
  void create_files(Disk& disk, const Path& draft) const;
  /// Collective, if the version has no snapshot.
  void write_pieces(ShardWriter& shard_writer, SnapshotReader& reader) const;

 private:
  struct WeightFile {
    std::string name;
    std::string header;
    std::vector<StoredTensor> tensors;
    std::vector<size_t> places;  // of those, in tensors_
  };
  void plan_shards(const Sidecars& sidecars, int64_t limit);
  std::string name_of_shard(size_t index) const;
  void write_carried(ShardWriter& shard_writer) const;

  const Captured& captured_;
  std::string kind_;
  std::string stem_;
  CopiedTensors carried_;
  // The version's tensors that are not kept, under the names that they are stored by, and then
  // those that are carried.
  Manifest tensors_;
  std::vector<std::string> digests_;
  std::vector<size_t> targets_;  // in the version, of those that are not carried
  std::vector<WeightFile> shards_;
};

}  // namespace weightsync::trainer_side
