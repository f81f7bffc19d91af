// The engine's side of weightsync in one process: a worker, the lead if it is worker 0, and their
// server. Every method is thread-safe.
#pragma once

#include "server_side/coordinator/coordinator.h"
#include "server_side/http/server.h"

namespace weightsync::server_side {

/// What a framework's adapter can choose, and its users cannot.
struct ServerOptions {
  bool listens = true;  // if not, only this process can publish to it
  ExtraRoutes routes;
  RelayHooks relay;
};

class Receiver {
 public:
  /// Collective among the workers. A failure of `declare` reaches all of them.
  Receiver(const std::function<EngineModel()>& declare, const ReceiverOptions& options,
           const ServerOptions& embedding = {});
  ~Receiver() { shut_down(); }
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  /// Empty if it does not listen.
  const std::string& url() const { return url_; }
  std::optional<Version> version() const { return gate_->state().version; }
  /// For a publisher in this process. It may outlive the receiver.
  Control control() const;

  /// For one that feeds the loader itself, and for a relay.
  std::shared_ptr<Coordinator> own_coordinator() const;

  /// As Gate::pin.
  std::unique_ptr<Pin> pin(Gate::Nesting nesting, Deadline deadline);
  /// Waits for a swap.
  std::unique_ptr<Pin> pin();

  bool staged() const;
  bool commit();
  /// On worker 0. Returns the step.
  int64_t rollback();
  /// On worker 0: frees the memory that all workers keep for the next version.
  void release();

  /// Fails the update in progress, and refuses later ones. The weights stay usable.
  void close();

 private:
  Json introduce(const EngineModel& declared, const ReceiverOptions& options,
                 const std::optional<ListenPolicy>& listen_policy);
  /// `options` has all but the catalog, which the workers' tensors make up.
  void coordinator(const std::vector<Json>& workers, Coordinator::Options options);
  /// As Gate::pin_as_they_are.
  std::unique_ptr<Pin> await_pin(Gate::Nesting nesting);
  void refuse_manual() const;
  void require_manual(const char* call) const;
  void shut_down();

  const int rank_;
  const double swap_timeout_;
  const bool is_manual_;
  const std::shared_ptr<Gate> gate_;
  std::string url_;
  std::weak_ptr<Coordinator> coordinator_for_callers_;

  // An engine that commits by hand holds a pin at all other times.
  std::mutex committing_;
  std::unique_ptr<Pin> standing_;

  std::mutex closing_;
  std::shared_ptr<Worker> worker_;
  std::shared_ptr<Coordinator> coordinator_;
  std::unique_ptr<HttpServer> server_;
};

}  // namespace weightsync::server_side
