// The coordinator's handle on all of an engine's workers. Thread-safe.
#pragma once

#include "server_side/coordinator/history.h"
#include "server_side/worker/worker_calls.h"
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
  template <typename Request, typename Answer, typename RequestFor>
  std::vector<Answer> ask_each(WorkerCall<Request, Answer> call, const RequestFor& request_for,
                               Deadline deadline) const {
    const Deadline own_deadline = size() > 1 ? before_cleanup(deadline) : deadline;
    std::vector<Answer> answers(size());
    on_each([&](size_t worker) {
      const Request& request = request_for(worker);
      answers[worker] = worker == 0 ? (own().*call.method)(request, own_deadline)
                                    : weightsync::ask(others_[worker - 1], call, request, deadline);
    });
    return answers;
  }
  /// Like `ask_each`, with one request for all.
  template <typename Request, typename Answer>
  std::vector<Answer> ask(WorkerCall<Request, Answer> call,
                          const std::type_identity_t<Request>& request, Deadline deadline) const {
    return ask_each(call, [&](size_t /*worker*/) { return request; }, deadline);
  }
  /// Like `ask`, but waits only briefly and ignores failures. For a call that a worker may miss,
  /// because it has a timeout of its own.
  template <typename Request>
  void tell(WorkerCall<Request, Empty> call, const std::type_identity_t<Request>& request) const {
    try {
      // Two such calls fit into the margin between the coordinator's deadline and the trainer's.
      ask(call, request, after(0.4 * kReplySeconds));
    } catch (const Error&) {
      return;
    }
  }

 private:
  void on_each(const std::function<void(size_t worker)>& step) const;

  std::shared_ptr<Worker> own_;
  std::vector<Control> others_;
};

}  // namespace weightsync::server_side
