// One rank's own files of resume state. The framework decides what is in them.
#pragma once

#include "sync/checkpoint/safetensors.h"
#include "trainer_side/checkpoint/hardlinks.h"
#include "trainer_side/checkpoint/shard_writer.h"

namespace weightsync::trainer_side {

struct ResumeFile {
  std::string name;  // within resume/
  std::string text;
  /// A file has either `text`, or `tensors` for a safetensors file. The views are contiguous, and
  /// on the host.
  Manifest tensors;
  std::vector<TensorView> views;
  bool refuses_nan = false;
  /// Set for frozen weights: the checksum of an identical file to hard-link to, if there is one. If
  /// `views` is empty, such a file must exist.
  std::optional<FileChecksum> hardlink;
};

struct ResumeFiles {
  std::vector<ResumeFile> files;
  std::shared_ptr<HardlinkIndex> hardlinks;
  std::shared_ptr<void> lease;  // keeps the views' memory alive
  /// Whether the views are the trainer's own tensors, so that the save must end before training
  /// goes on.
  bool are_live = false;

  int64_t bytes() const;
  /// Returns each file's checksum, by its path within the checkpoint.
  FileChecksums file_checksums() const;
  void write(ShardWriter& shard_writer) const;
};

/// Returns the checksum of the safetensors file that these tensors would make.
FileChecksum checksum_for(const Manifest& tensors, const Digests& digests);

}  // namespace weightsync::trainer_side
