// Has a relay serve the newest intact checkpoint of a run's folder, unless a trainer holds the
// relay. It never goes back to a checkpoint that is older than one which it has served or passed
// over.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "sync/checkpoint/listing.h"
#include "sync/protocol/control.h"

namespace weightsync::cli {

class Follower {
 public:
  /// Refuses what can never become a run's folder.
  Follower(const std::string& folder, double timeout);

  /// These two are for one thread. The first takes the statuses of the relay's engines.
  void start(const std::vector<Json>& engines);
  void look(const Control& relay);

  /// Its part of the relay's status. Any thread may ask.
  Json status() const;

 private:
  /// A checkpoint that could not be read. The fault may have been the file system's, so the
  /// checkpoint is read again when its files change, and otherwise at growing intervals.
  struct FailedRead {
    std::string files;  // their sizes and times
    std::string cause;
    double interval = 0;  // seconds
    Deadline next_read;
  };

  void list();
  /// Returns why the newest checkpoint is not served; empty if it is.
  std::string serve_newest(const Control& relay);
  /// Likewise, for this one.
  std::string serve(const FolderEntry& checkpoint, const Control& relay);
  void pass(const FolderEntry& checkpoint);
  void report(std::optional<int64_t> awaited, const std::string& error);

  const Path folder_;
  const double timeout_;
  std::vector<Json> engines_at_start_;  // until the folder has first been read
  std::vector<FolderEntry> listed_;
  std::set<std::string> passed_;                    // by the id of the version
  std::map<std::string, FailedRead> failed_reads_;  // likewise
  Deadline rests_until_;

  mutable std::mutex mutex_;
  std::optional<int64_t> awaited_;  // the step of a checkpoint that is newer than what is served
  std::string error_;
};

}  // namespace weightsync::cli
