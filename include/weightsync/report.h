// The result of publishing or saving one version.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace weightsync {

struct EngineReport {
  std::string name;
  std::string transport;
  int64_t bytes_sent = 0;  // by the trainer, and not by another engine
  double pause_seconds = 0;
  std::vector<std::string> notes;  // where a slower path was taken, and why
  std::string backend;  // for rdma: NIXL's backend and its devices, such as "UCX on mlx5_0"
  std::string source;   // the engine that has passed the version on to this one, if any
};

/// Times are measured from the start of the call.
struct Report {
  int64_t step = 0;
  std::string version_id;
  double capture_seconds = 0;
  double serving_seconds = 0;
  double saved_seconds = 0;
  std::vector<EngineReport> engines;
  std::string checkpoint;  // empty until one is saved
  /// The seconds spent in each phase that ran: wait, connect, capture, stage, commit, save and
  /// store.
  std::map<std::string, double> phases;
  std::map<std::string, std::string> left_behind;  // engine name -> why it missed the version
  bool skipped = false;                            // a newer version took its place
  std::string stored;                              // "anchor" or "delta", once it is in the store
  int64_t bytes_stored = 0;
  double stored_seconds = 0;
};

}  // namespace weightsync
