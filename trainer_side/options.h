#pragma once

#include "sync/protocol/control.h"
#include "trainer_side/checkpoint/saver.h"
#include "trainer_side/gathered/sink.h"

namespace weightsync::trainer_side {

struct PublisherOptions {
  std::vector<std::string> urls;  // rank 0's rule
  /// In their place. It is also called from another thread, but by one at a time.
  std::function<std::vector<std::string>()> list_urls;
  std::vector<Control> receivers;                      // in this rank's process
  std::vector<std::shared_ptr<FullTensorSink>> sinks;  // likewise
  SaveOptions checkpoints;
  /// Called on rank 0, on the caller's thread, with what is about to be saved.
  std::function<Sidecars(const VersionSchema&)> sidecars;
  Encoding encoding;
  Encoding checkpoint_encoding;
  std::string transport = "auto";
  bool snapshot = true;
  int64_t bucket_bytes = 16 << 20;  // of a version that has no snapshot
  std::string in_flight = "finish";
  std::string require = "all";
  std::string backlog = "wait";
  std::optional<bool> delta;  // unless it is given, where that is faster
  std::string run_id;
  Token token;  // rank 0's counts
  double timeout = 60;
  double connect_timeout = 60;
  /// Runs after each bucket of a version that has no snapshot, with the share of a pass that is
  /// done.
  std::function<void(double)> on_bucket;
  bool is_push = false;
  bool force = false;
  std::string rollback;                 // as in Credentials
  std::function<void()> before_commit;  // as in UpdateTransaction::Participants
};

}  // namespace weightsync::trainer_side
