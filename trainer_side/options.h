// The options of a Publisher.
#pragma once

#include "sync/delivery/quorum.h"
#include "sync/net/locality.h"
#include "sync/protocol/control.h"
#include "trainer_side/checkpoint/saver.h"
#include "trainer_side/gathered/sink.h"
#include "trainer_side/gathered/stock/bucket_sender.h"
#include "trainer_side/store/version_writer.h"

namespace weightsync::trainer_side {

/// What `publish` does while the previous version is still being delivered.
enum class Backlog : uint8_t { kWait, kSkip };
constexpr std::array<std::string_view, 2> kBacklogNames{"wait", "skip"};

inline Backlog backlog_named(std::string_view name) {
  return enum_named<Backlog>(kBacklogNames, name, "backlog");
}

struct PublisherOptions {
  std::vector<std::string> urls;  // only rank 0's are used
  /// Replaces `urls`, if set. It is also called from a background thread, but never concurrently.
  std::function<std::vector<std::string>()> list_urls;
  std::vector<Control> receivers;                      // in this rank's process
  std::vector<std::shared_ptr<FullTensorSink>> sinks;  // in this rank's process
  SaveOptions checkpoints;
  Encoding encoding;
  std::string transport = "auto";
  bool snapshot = true;
  int64_t bucket_bytes = 16 << 20;  // for a version that has no snapshot
  InFlight in_flight = InFlight::kFinish;
  Requirement require;
  Backlog backlog = Backlog::kWait;
  std::optional<bool> delta;    // if unset, deltas are used where they are faster
  std::optional<bool> fan_out;  // if unset, versions fan out where that is faster
  std::string run_id;
  std::string serve_as;  // as in `engine_control`; only rank 0's is used
  Token token;           // only rank 0's is used
  double timeout = 60;
  double connect_timeout = 60;
  std::optional<double> drain_timeout;
  /// Called after each bucket of a version that has no snapshot, with the fraction of the pass that
  /// is done.
  std::function<void(double)> on_bucket;
  bool is_push = false;
  bool force = false;
  std::string rollback;                 // as in Credentials
  std::function<void()> before_commit;  // as in UpdateTransaction::Participants
  Locality locality = own_locality();   // tests set it, to stand for several hosts
  stock::TorchRoutes torch_routes;
  StoreOptions store;

  Timeouts timeouts() const { return {timeout, drain_timeout_for(drain_timeout, timeout)}; }
};

}  // namespace weightsync::trainer_side
