// The coordinator's handle on all of an engine's workers. Thread-safe.
#pragma once

#include <future>
#include <list>

#include "server_side/coordinator/history.h"
#include "server_side/worker/worker_calls.h"
#include "sync/protocol/control.h"

namespace weightsync::server_side {

class WorkerGroup {
 public:
  struct Other {
    Control control;
    std::string host;  // empty if it is on worker 0's host
  };
  /// `own` is worker 0, in this process. `others` are workers 1 and up.
  WorkerGroup(std::shared_ptr<Worker> own, std::vector<Other> others)
      : own_(std::move(own)), others_(std::move(others)) {}

  /// Throws unless every worker on another host answers.
  void require_reachable() const;

  Worker& own() const { return *own_; }
  size_t size() const { return others_.size() + 1; }
  /// Returns the prefix for an error message about that worker.
  std::string prefix(size_t worker) const;

  template <typename Request, typename Answer>
  Answer ask_one(size_t worker, WorkerCall<Request, Answer> call,
                 const std::type_identity_t<Request>& request, Deadline deadline) const {
    if (worker > 0) return weightsync::ask(others_[worker - 1].control, call, request, deadline);
    return (own().*call.method)(request, size() > 1 ? before_cleanup(deadline) : deadline);
  }

  /// Makes the call on all workers in parallel, and waits for all of them. Returns their answers by
  /// rank, or throws one error that combines their failures.
  template <typename Request, typename Answer, typename RequestFor>
  std::vector<Answer> ask_each(WorkerCall<Request, Answer> call, const RequestFor& request_for,
                               Deadline deadline) const {
    std::vector<Answer> answers(size());
    on_each([&](size_t worker) {
      answers[worker] = ask_one(worker, call, request_for(worker), deadline);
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
  /// because it has a timeout of its own, and that does no harm if it comes twice or late.
  template <typename Request>
  void tell(WorkerCall<Request, Empty> call, const std::type_identity_t<Request>& request) const {
    try {
      // Two such calls fit into the margin between the coordinator's deadline and the trainer's.
      ask(call, request, after(0.4 * kReplySeconds));
    } catch (const Error&) {
      repeat_between_hosts([call, request](const Control& control, Deadline deadline) {
        weightsync::ask(control, call, request, deadline);
      });
    }
  }

 private:
  void on_each(const std::function<void(size_t worker)>& step) const;
  /// Makes a call again in the background, on the workers of other hosts. One lost packet takes
  /// longer than `tell` waits.
  void repeat_between_hosts(const std::function<void(const Control&, Deadline)>& call) const;

  struct Repeats {
    std::mutex mutex;
    std::list<std::future<void>> running;
  };
  std::shared_ptr<Worker> own_;
  std::vector<Other> others_;
  std::unique_ptr<Repeats> repeats_ = std::make_unique<Repeats>();
};

}  // namespace weightsync::server_side
