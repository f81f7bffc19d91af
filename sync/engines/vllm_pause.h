// Stops and resumes vLLM's generation, by its own routes. One thread at a time may use each.
//
// vLLM's drain runs only the requests that hold KV cache blocks. A request that was preempted waits
// among the new ones, half generated, and would go on under the next version. No route lists such
// requests, so vLLM's metrics must show that there is none. Until they do, it runs and drains
// again.
#pragma once

#include "sync/engines/engine_api.h"

namespace weightsync {

/// The sum over the samples of one Prometheus metric whose labels hold `label`, if it has any.
std::optional<double> metric_in(const std::string& metrics, std::string_view name,
                                std::string_view label = "");

class VllmPause {
 public:
  explicit VllmPause(EngineApi server) : server_(std::move(server)) {}
  const EngineApi& server() const { return server_; }

  /// Deals with the requests in flight, and clears the caches that depend on the weights. New
  /// requests wait. After a failure, call `resume`.
  void pause(InFlight in_flight, Deadline deadline);
  /// The same for a vLLM that is paused, and must not run before its weights are replaced.
  void extend(InFlight in_flight, bool is_half_loaded, Deadline deadline);
  void clear_caches(Deadline deadline) const;
  void resume(Deadline deadline) const;

 private:
  struct Requests {
    double running = 0;
    double waiting = 0;
    /// The preemptions of requests that have not finished. Those of aborted ones stay in it.
    double open_preemptions = 0;
    double counted_since = 0;
  };
  std::optional<Requests> requests(Deadline deadline) const;
  Requests required_requests(Deadline deadline) const;
  bool may_have_preempted(const Requests& now) const;
  void drain(Deadline deadline);
  Json post(const std::string& path, Deadline deadline) const;

  EngineApi server_;
  Requests settled_;  // at the last time when no preempted request can have been waiting
};

}  // namespace weightsync
