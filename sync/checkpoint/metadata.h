// weightsync.json, which says what a checkpoint holds. docs/formats.md has its fields.
#pragma once

#include <map>
#include <optional>

#include "sync/base/file.h"
#include "sync/base/json.h"
#include "sync/tensor/manifest.h"

namespace weightsync {

constexpr const char* kMetadataFile = "weightsync.json";
constexpr const char* kResumeFolder = "resume/";
constexpr int kCheckpointFormat = 1;

/// What a file was when it was saved.
struct FileChecksum {
  int64_t bytes = 0;
  std::string digest;   // of all bytes, or of a safetensors file's header
  std::string tensors;  // the version digest of a safetensors file's tensors

  bool operator==(const FileChecksum&) const = default;
};
using FileChecksums = std::map<std::string, FileChecksum>;  // by path within the checkpoint
void to_json(Json& json, const FileChecksum& file_checksum);
void from_json(const Json& json, FileChecksum& file_checksum);

using Metrics = std::map<std::string, double>;

/// A checkpoint's place in its run.
struct PlaceInRun {
  int64_t restarts = 0;
  int64_t step = 0;
};

struct CheckpointMetadata {
  int64_t step = 0;
  std::string version_id;
  std::string run;
  int64_t restarts = 0;
  int64_t time = 0;  // milliseconds since 1970
  std::optional<double> epoch;
  Metrics metrics;
  std::string name;  // that it was saved under
  bool is_named = false;
  bool is_past_step = false;  // the model has changed since, so no run resumes from it
  /// These three are of the exported weights: "model", "adapter", "trainable" or "none".
  std::string exported = "model";
  Manifest tensors;
  std::vector<std::string> digests;
  FileChecksums files;
  std::optional<PlaceInRun> resumed_from;  // by the process that saved it

  /// Throws a checkpoint error that names the file.
  static CheckpointMetadata read(const Path& checkpoint);
  std::string text() const;
  /// All but the tensors and the files.
  Json summary() const;
  bool can_resume() const { return has_state() && !is_past_step; }
  bool has_state() const { return files.contains(cat(kResumeFolder, "rank-0.json")); }
};

/// Whether it is a file's path that cannot leave its folder.
bool stays_inside(const std::string& name);

/// The checkpoint may be intact, but this release cannot tell.
struct NewerFormat : Error {
  using Error::Error;
};

}  // namespace weightsync
