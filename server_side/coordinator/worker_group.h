// An engine's workers, as the lead sees them. Thread-safe.
#pragma once

#include "server_side/coordinator/history.h"
#include "server_side/worker/worker.h"
#include "sync/protocol/control.h"

namespace weightsync::server_side {

class WorkerGroup {
 public:
  /// `others` are workers 1 and up.
  WorkerGroup(std::shared_ptr<Worker> own, std::vector<Control> others)
      : own_(std::move(own)), others_(std::move(others)) {}

  Worker& own() const { return *own_; }
  size_t size() const { return others_.size() + 1; }
  /// What a message about that worker begins with.
  std::string prefix(size_t worker) const { return size() > 1 ? cat("worker ", worker, ": ") : ""; }

  /// Makes the call on all at once. When all have ended, it throws their failures.
  std::vector<Json> ask(const std::string& call, const std::function<Json(size_t)>& body_for,
                        Deadline deadline) const;
  std::vector<Json> ask(const std::string& call, const Json& body, Deadline deadline) const;
  /// For a call that a worker may miss, as it has a deadline of its own.
  void tell(const std::string& call, const Json& body) const;

 private:
  std::shared_ptr<Worker> own_;
  std::vector<Control> others_;
};

/// Of the tensors, from all workers' sums of their slices.
std::vector<std::string> digests_in(const Catalog& catalog, const std::vector<Json>& answers);
/// Of the tensors that have a digest. A worker that gives no sums has found all wrong.
std::vector<size_t> wrong_among(const Catalog& catalog, const std::vector<Json>& answers,
                                const std::vector<std::string>& digests);

}  // namespace weightsync::server_side
