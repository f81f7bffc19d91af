// The engine's side of weightsync in one process.
#pragma once

#include "server_side/follow/store_follower.h"
#include "server_side/http/server.h"
#include "sync/collective/group.h"

namespace weightsync::server_side {

/// Options that a framework's adapter sets. Users do not see them.
struct ServerOptions {
  bool listens = true;  // if false, only this process can publish to the receiver
  ExtraRoutes routes;
  RelayHooks relay;
  /// If set, the workers are its ranks, and meet through it. Only the constructor uses it.
  std::shared_ptr<Group> group;
  Locality locality = own_locality();  // tests set it, to stand for several hosts
  /// How to reach the store that ReceiverOptions::follow names. Its location is not used.
  StoreAccess store_access;
  std::shared_ptr<ObjectStorage>
      store_objects;  // replaces both, if set. The caller has checked it.
};

/// Owns one Worker, the Coordinator if this process is worker 0, and an HttpServer. Worker 0's
/// server answers trainers. Any other worker's server answers only the
/// coordinator, and listens on loopback if they share a host. Every method is thread-safe.
class Receiver {
 public:
  /// Collective among the engine's workers. If `declare` throws on one worker, all workers throw.
  Receiver(const std::function<EngineModel()>& declare, const ReceiverOptions& options,
           const ServerOptions& server_options = {});
  ~Receiver() { shut_down(); }
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  /// The engine's URL. Empty if the receiver does not listen.
  const std::string& url() const { return url_; }
  std::optional<Version> version() const { return gate_->state().version; }
  /// Returns the control channel for a publisher in this process. The channel may outlive the
  /// receiver.
  Control control() const;

  /// For a relay, and for a trainer in this process that calls the engine's loader directly.
  std::shared_ptr<Coordinator> own_coordinator() const;

  /// A relay calls this once it is ready, with its engines' statuses. Any other receiver follows
  /// its store from the start.
  void start_following(std::vector<Json> engines);

  bool has_live_swap() const { return gate_->has_live_swap(); }
  /// See Gate::pin.
  std::unique_ptr<Pin> pin(Gate::Nesting nesting, Deadline deadline);
  /// Pins the weights, after waiting for any swap in progress.
  std::unique_ptr<Pin> pin();

  /// With manual_commit: whether a version is waiting for `commit`, or the weights are invalid.
  bool staged() const;
  /// With manual_commit: lets a waiting swap through. Returns whether the version has changed.
  bool commit();
  /// On worker 0: rolls all workers back to the previous version, and returns its step.
  int64_t rollback();
  /// On worker 0: frees the memory that all workers keep for the next version.
  void release();

  /// Fails the update in progress, and refuses later ones. The weights stay usable.
  void close();

 private:
  /// Creates this process's Worker, and returns what it tells worker 0 at the rendezvous.
  /// `own_address` is as in Rendezvous.
  Json start_worker(const EngineModel& declared, const ReceiverOptions& options,
                    const std::optional<ListenPolicy>& listen_policy,
                    const std::string& own_address);
  /// On worker 0. Builds `options.declared` from the workers' tensors, and creates the Coordinator.
  void start_coordinator(const std::vector<Json>& workers, Coordinator::Options options,
                         const std::shared_ptr<const Certificate>& certificate);
  /// Retries Gate::pin_unchecked until it succeeds, and throws after a long timeout.
  std::unique_ptr<Pin> await_pin(Gate::Nesting nesting);
  void refuse_manual() const;
  void require_manual(const char* call) const;
  void shut_down();

  const int rank_;
  const std::optional<double> swap_timeout_;
  const bool is_manual_;
  const std::shared_ptr<Gate> gate_;
  std::string url_;
  std::weak_ptr<Coordinator> coordinator_for_callers_;

  // With manual_commit, the receiver holds a pin at all times, except inside `commit`.
  std::mutex commit_mutex_;
  std::unique_ptr<Pin> manual_pin_;

  std::mutex close_mutex_;
  std::shared_ptr<const Store> store_;       // null unless the engine follows one
  std::shared_ptr<StoreFollower> follower_;  // on worker 0
  int64_t model_bytes_ = 0;
  std::shared_ptr<Worker> worker_;
  std::shared_ptr<Coordinator> coordinator_;
  std::unique_ptr<HttpServer> server_;
};

}  // namespace weightsync::server_side
