// A checkpoint's metadata file, weightsync.json. docs/formats.md lists its fields.
#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "sync/base/file.h"
#include "sync/base/json.h"
#include "sync/tensor/manifest.h"

namespace weightsync {

/// Returns this host's time, in milliseconds since 1970.
inline int64_t unix_milliseconds() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(now).count();
}

constexpr const char* kMetadataFile = "weightsync.json";
constexpr const char* kResumeFolder = "resume/";
constexpr int kCheckpointFormat = 1;

/// The size and digests of a file when it was saved.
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
  std::string name;  // the name that the checkpoint was saved under
  bool is_named = false;
  bool is_past_step = false;  // the model had changed since `step`, so no run resumes from it
  /// What the exported weights are: "model", "adapter", "trainable" or "none". `tensors` and
  /// `digests` describe those weights.
  std::string exported = "model";
  Manifest tensors;
  Digests digests;
  FileChecksums files;
  std::optional<PlaceInRun> resumed_from;  // where the process that saved it had resumed from

  /// Throws a checkpoint error that names the file.
  static CheckpointMetadata read(const Path& checkpoint);
  std::string text() const;
  /// Returns the fields that a listing shows, which leave out the tensors and the files.
  Json summary() const;
  bool can_resume() const { return has_state() && !is_past_step; }
  bool has_state() const { return files.contains(cat(kResumeFolder, "rank-0.json")); }
};

/// Returns whether `name` is a relative file path that cannot lead out of its folder.
bool stays_inside(const std::string& name);

/// Thrown for a format that this release cannot read. The checkpoint may well be intact.
struct NewerFormat : Error {
  using Error::Error;
};

}  // namespace weightsync
