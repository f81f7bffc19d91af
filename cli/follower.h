// Implements `relay --follow` for a run's folder. It makes a relay serve the newest intact
// checkpoint, unless a trainer holds the relay.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "sync/checkpoint/listing.h"
#include "sync/protocol/control.h"

namespace weightsync::cli {

/// A checkpoint is *handled* once it, or a newer checkpoint, has been served or deliberately
/// skipped. A handled checkpoint is never served, so the relay never goes back. A checkpoint that
/// cannot be read stays unhandled, and an older one may be served meanwhile.
///
/// One thread calls `start` and then `poll`. Any thread may call `status`, which reads only the
/// members that `mutex_` guards.
class CheckpointFollower {
 public:
  /// Throws if `folder` can never become a run's folder. It need not exist yet.
  CheckpointFollower(const std::string& folder, double timeout);

  /// `engines` holds the status of each of the relay's engines.
  void start(const std::vector<Json>& engines);
  /// Lists the folder, and serves its newest checkpoint if that is new.
  void poll(const Control& relay);

  /// Returns the "follow" object of the relay's status.
  Json status() const;

 private:
  /// A checkpoint that could not be read. The fault may have been the file system's, so the
  /// checkpoint is read again when its files change, and otherwise at growing intervals.
  struct FailedRead {
    std::string files;  // the files' sizes and modification times
    std::string cause;
    double interval = 0;  // seconds
    Deadline next_read;
  };

  void list();
  /// Returns why the newest checkpoint is not served, or "" if it is.
  std::string serve_newest(const Control& relay);
  /// Serves the checkpoint unless it is outdated. Returns why it cannot be read, or else "". Throws
  /// if the push fails.
  std::string serve(const FolderEntry& checkpoint, const Control& relay);
  /// Marks the checkpoint and all older ones as handled.
  void mark_handled(const FolderEntry& checkpoint);
  void report(std::optional<int64_t> awaited, const std::string& error);

  const Path folder_;
  const double timeout_;
  std::vector<Json> engines_at_start_;  // kept until the folder is first listed
  std::vector<FolderEntry> listed_;
  std::set<std::string> handled_;                   // version ids
  std::map<std::string, FailedRead> failed_reads_;  // by version id
  Deadline retry_at_;

  mutable std::mutex mutex_;
  /// The step of a checkpoint that is newer than what is served.
  std::optional<int64_t> awaited_step_;
  std::string error_;
};

}  // namespace weightsync::cli
