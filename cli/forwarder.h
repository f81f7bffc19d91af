// The part of a relay that forwards versions to the host's engines. It acts as the loader of the
// relay's own receiver. The receiver stages each version in memory that the Forwarder shares with
// the engines, and the Forwarder stages and commits on the engines when the receiver does. It uses
// the credentials of the version's trainer or push, so the engines order versions as they would
// without a relay.
#pragma once

#include "cli/commands.h"
#include "server_side/coordinator/coordinator.h"
#include "sync/delivery/catch_up.h"
#include "sync/delivery/snapshot_pool.h"

namespace weightsync::cli {

/// For each version, the receiver calls `allocate_buffer`, `stage`, `commit` and `end`, from one
/// thread at a time. `staged_` and `transaction_` are set only between `stage` and `end`. The
/// receiver must be closed before this object is destroyed.
class Forwarder {
 public:
  /// Waits until as many engines answer as `arguments.require` asks for.
  Forwarder(const RelayArguments& arguments, const CallOptions& access);
  ~Forwarder() { fleet_->leave(); }
  Forwarder(const Forwarder&) = delete;
  Forwarder& operator=(const Forwarder&) = delete;

  /// Returns the model for the relay's receiver: the first engine's tensors, unsharded.
  server_side::EngineModel declared();
  /// Starts keeping the relay's position in the order of versions up to date with its engines.
  /// Returns the statuses of the engines that answer.
  std::vector<Json> start(const std::shared_ptr<server_side::Coordinator>& coordinator);

  /// Any thread may call `urls` and `pass_on_leave`.
  const std::vector<std::string>& urls() const { return urls_; }
  void pass_on_leave(const std::string& incarnation, Deadline deadline) const;

 private:
  std::shared_ptr<server_side::WeightBuffer> allocate_buffer(const Manifest& tensors);
  void stage(const server_side::WeightBuffer& buffer, const server_side::IncomingVersion& incoming);
  bool renew(double idle_seconds, Deadline deadline);
  void stop_renewing();
  void commit(Deadline deadline);
  void end();

  const std::vector<std::string> urls_;
  const CallOptions access_;
  const Credentials own_credentials_;  // the relay's own credentials, which name no trainer
  std::vector<Control> controls_;
  std::mutex mutex_;
  std::weak_ptr<server_side::Coordinator> coordinator_;  // guarded by `mutex_`
  /// The engines that have staged the version. Guarded by `mutex_`.
  std::vector<std::pair<Control, SessionId>> awaiting_commit_;
  std::atomic<bool> has_progressed_ = false;  // since the last `renew`
  Deadline trainer_deadline_;  // of the call in progress. Once it has passed, nothing is renewed.
  SingleRankGroup single_rank_;
  SocketGroup socket_group_{single_rank_, after(1)};
  Manifest tensors_;
  LoadRules rules_;
  /// The first engine's config. Trainers, folders and the other engines are compared with it.
  SharedConfig config_;
  SnapshotPool pool_{socket_group_};
  int64_t snapshot_bytes_ = 0;
  std::weak_ptr<const Snapshot> receiving_;  // the snapshot that `allocate_buffer` gave out last
  std::optional<Fleet> fleet_;
  std::optional<Delivery> staged_;
  std::optional<UpdateTransaction> transaction_;  // not set for a catch-up
  std::optional<CatchUp> catch_up_;
};

}  // namespace weightsync::cli
