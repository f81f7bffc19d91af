// The files of resume state that one rank has of its own. The framework decides what is in them.
#pragma once

#include "sync/checkpoint/safetensors.h"
#include "trainer_side/checkpoint/hardlinks.h"
#include "trainer_side/checkpoint/shard_writer.h"

namespace weightsync::trainer_side {

struct ResumeFile {
  std::string name;  // within resume/
  std::string text;
  /// Or else it is a safetensors file. The views are contiguous, and on the host.
  Manifest tensors;
  std::vector<TensorView> views;
  bool refuses_nan = false;
  /// Of frozen weights, which are linked to a twin if there is one. With no views, there must be.
  std::optional<FileChecksum> hardlink;
};

struct ResumeFiles {
  std::vector<ResumeFile> files;
  std::shared_ptr<HardlinkIndex> hardlinks;
  std::shared_ptr<void> lease;  // on the views' memory
  /// Whether the views are the trainer's own tensors, so that the save must end before it goes on.
  bool are_live = false;

  int64_t bytes() const;
  /// By path within the checkpoint.
  FileChecksums file_checksums() const;
  void write(ShardWriter& shard_writer) const;
};

/// Of the file that these tensors would make.
FileChecksum checksum_for(const Manifest& tensors, const std::vector<std::string>& digests);

}  // namespace weightsync::trainer_side
