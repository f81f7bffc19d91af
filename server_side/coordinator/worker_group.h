// The coordinator's handle on all of an engine's workers. Thread-safe.
#pragma once

#include "server_side/coordinator/history.h"
#include "server_side/worker/worker.h"
#include "sync/protocol/control.h"

namespace weightsync::server_side {

class WorkerGroup {
 public:
  /// `own` is worker 0, in this process. `others` are workers 1 and up.
  WorkerGroup(std::shared_ptr<Worker> own, std::vector<Control> others)
      : own_(std::move(own)), others_(std::move(others)) {}

  Worker& own() const { return *own_; }
  size_t size() const { return others_.size() + 1; }
  /// Returns the prefix for an error message about that worker.
  std::string prefix(size_t worker) const { return size() > 1 ? cat("worker ", worker, ": ") : ""; }

  /// Makes the call on all workers in parallel, and waits for all of them. Returns their answers by
  /// rank, or throws one error that combines their failures.
  std::vector<Json> ask(const std::string& call, const std::function<Json(size_t)>& body_for,
                        Deadline deadline) const;
  std::vector<Json> ask(const std::string& call, const Json& body, Deadline deadline) const;
  /// Like `ask`, but waits only briefly and ignores failures. For a call that a worker may miss,
  /// because it has a timeout of its own.
  void tell(const std::string& call, const Json& body) const;

 private:
  std::shared_ptr<Worker> own_;
  std::vector<Control> others_;
};

/// Returns each tensor's digest, from the digest sums of all workers' slices.
std::vector<std::string> digests_in(const Catalog& catalog, const std::vector<Json>& answers);
/// Returns the indices of the tensors that do not match `digests`. Empty digests are not checked.
/// If a worker has returned no sums, every checked tensor counts as a mismatch.
std::vector<size_t> mismatched_tensors(const Catalog& catalog, const std::vector<Json>& answers,
                                       const std::vector<std::string>& digests);

}  // namespace weightsync::server_side
