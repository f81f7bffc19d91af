// Compares a checkpoint's files with its record.
#pragma once

#include "sync/checkpoint/metadata.h"

namespace weightsync {

FileChecksum checksum_of(std::string_view bytes);
/// Of a safetensors file.
FileChecksum checksum_of(std::string_view header, const Manifest& tensors,
                         const std::vector<std::string>& digests);

/// Hashes the file anew. Returns how it differs, as in "is missing", or nothing if it does not.
std::string change_in(const Path& file, const FileChecksum& saved, bool with_tensors = true);

struct Damage {
  std::string text;
  /// Whether it is in the weights or the resume state, and not in a file that people edit, such as
  /// the config.
  bool is_vital = true;
};

struct Inspection {
  /// Several processes can each take a part of the files.
  size_t part = 0;
  size_t parts = 1;
  bool with_exported_tensors = true;
};
std::vector<Damage> damage_in(const Path& checkpoint, const CheckpointMetadata& record,
                              const Inspection& inspection = {});
/// The first that is vital, or nothing.
std::string vital_damage_in(const Path& checkpoint, const CheckpointMetadata& record);

}  // namespace weightsync
