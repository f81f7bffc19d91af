// A relay's loader. The relay's receiver stages each version in memory that this shares with the
// host's engines, and it stages and commits on those as the receiver does. It does so in the name
// of the version's own trainer or push, so the engines order versions as they would with no relay.
#pragma once

#include "cli/commands.h"
#include "server_side/coordinator/coordinator.h"
#include "trainer_side/fleet/catch_up.h"

namespace weightsync::cli {

/// The receiver calls it from one thread at a time, and must be closed first.
class Forwarder {
 public:
  /// Waits for enough engines.
  Forwarder(const RelayArguments& arguments, const Access& access);
  ~Forwarder() { fleet_->leave(); }
  Forwarder(const Forwarder&) = delete;
  Forwarder& operator=(const Forwarder&) = delete;

  /// The first engine's tensors, whole.
  server_side::EngineModel declared();
  /// From now on the relay's place in the order of versions keeps up with its engines'. Returns
  /// the statuses of those that answer.
  std::vector<Json> start(const std::shared_ptr<server_side::Coordinator>& coordinator);

  /// Any thread may call these two.
  const std::vector<std::string>& urls() const { return urls_; }
  void pass_on_leave(const std::string& incarnation) const;

 private:
  std::shared_ptr<server_side::WeightBuffer> room(const Manifest& tensors);
  void stage(const server_side::WeightBuffer& buffer, const Json& notes);
  void commit(Deadline deadline);
  void end();
  std::vector<uint64_t> pooled() const;

  const std::vector<std::string> urls_;
  const Access access_;
  const Credentials own_;  // which name no trainer
  std::vector<Control> controls_;
  std::mutex mutex_;
  std::weak_ptr<server_side::Coordinator> coordinator_;  // under that lock
  trainer_side::SingleRankGroup single_rank_;
  trainer_side::SocketGroup socket_group_{single_rank_, after(1)};
  Manifest tensors_;
  LoadRules rules_;
  /// The first engine's. Trainers and folders are compared with it, and so are the other engines.
  SharedConfig config_;
  std::vector<std::shared_ptr<Snapshot>> pool_;
  uint64_t last_id_ = 0;
  std::optional<trainer_side::Fleet> fleet_;
  std::optional<trainer_side::Delivery> staged_;
  std::optional<trainer_side::UpdateTransaction> transaction_;  // unless that is a catch-up
  std::optional<trainer_side::CatchUp> catch_up_;
};

}  // namespace weightsync::cli
