// Checks a checkpoint's files against the checksums in its metadata.
#pragma once

#include "sync/checkpoint/metadata.h"

namespace weightsync {

FileChecksum checksum_of(std::string_view bytes);
FileChecksum checksum_of(const File& file);
/// Returns the checksum of a safetensors file, from its header and its tensors' digests.
FileChecksum checksum_of(std::string_view header, const Manifest& tensors, const Digests& digests);

/// Hashes the file, and returns how it differs from `saved`, as in "is missing". Returns "" if it
/// is unchanged.
std::string change_in(const Path& file, const FileChecksum& saved, bool with_tensors = true);

struct Damage {
  std::string text;
  /// Whether the damage is in the weights or the resume state, rather than in a file that people
  /// edit, such as the config.
  bool is_vital = true;
};

struct Inspection {
  /// Several processes can split the files among them. This one checks part `part` of `parts`.
  size_t part = 0;
  size_t parts = 1;
  bool with_exported_tensors = true;
  bool with_state_tensors = true;
};
std::vector<Damage> damage_in(const Path& checkpoint, const CheckpointMetadata& metadata,
                              const Inspection& inspection = {});
/// Returns the text of the first vital damage, or "" if there is none.
std::string vital_damage_in(const Path& checkpoint, const CheckpointMetadata& metadata);

}  // namespace weightsync
