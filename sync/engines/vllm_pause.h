// Pauses and resumes vLLM's generation through its native routes.
//
// vLLM's own drain finishes only the requests that hold KV cache blocks. A preempted request waits
// among the new ones, half generated, and would continue under the next version. No route lists
// preempted requests, so vLLM's metrics must show that there are none. Until they do, vLLM is
// resumed briefly and drained again.
#pragma once

#include "sync/engines/engine_api.h"

namespace weightsync {

/// Sums the samples of a Prometheus metric whose labels contain `label`. Returns nullopt if there
/// are no such samples.
std::optional<double> metric_in(const std::string& metrics, std::string_view name,
                                std::string_view label = "");

/// Only one thread at a time may use an instance.
class VllmPause {
 public:
  explicit VllmPause(EngineApi server) : server_(std::move(server)) {}
  const EngineApi& server() const { return server_; }

  /// Finishes, keeps or aborts the requests in flight, and clears the caches that depend on the
  /// weights. New requests are queued. If this throws, call `resume`.
  void pause(InFlight in_flight, Deadline deadline);
  /// Like `pause`, for a vLLM that is already paused and must not run before its weights are
  /// replaced.
  void extend(InFlight in_flight, bool is_half_loaded, Deadline deadline);
  void clear_caches(Deadline deadline) const;
  void resume(Deadline deadline) const;

 private:
  struct RequestMetrics {
    double running = 0;
    double waiting = 0;
    /// Counts the preemptions of requests that have not finished. The preemptions of aborted
    /// requests are never subtracted.
    double open_preemptions = 0;
    double counted_since = 0;  // when the preemption counter was created
  };
  std::optional<RequestMetrics> read_metrics(Deadline deadline) const;
  RequestMetrics require_metrics(Deadline deadline) const;
  bool may_have_preempted(const RequestMetrics& now) const;
  void drain(Deadline deadline);
  Json post(const std::string& path, Deadline deadline) const;

  EngineApi server_;
  /// The metrics at the last time when no preempted request can have been waiting.
  RequestMetrics baseline_;
};

}  // namespace weightsync
