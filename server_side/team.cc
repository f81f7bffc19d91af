#include "server_side/team.h"

#include "sync/in_parallel.h"

namespace weightsync::server_side {

std::vector<Json> Team::ask(const std::string& call, const std::function<Json(size_t)>& body_for,
                            Deadline deadline) const {
  const double timeout = size() > 1 ? callee_timeout(deadline) : seconds_until(deadline);
  std::vector<Json> answers(size());
  const auto failures = in_parallel(size(), [&](size_t worker) {
    Json body = body_for(worker);
    body["timeout"] = timeout;
    answers[worker] =
        worker == 0 ? own_->control(call, body) : others_[worker - 1](call, body, deadline);
  });
  for (size_t worker = 0; worker < size(); ++worker) {
    try {
      if (failures[worker]) std::rethrow_exception(failures[worker]);
    } catch (const Unreachable&) {
      throw Error(Error::kEngine,
                  cat("worker ", worker, " has gone; restart all of the engine's workers"));
    } catch (const std::exception& error) {
      throw restated(error, prefix(worker));
    }
  }
  return answers;
}

std::vector<Json> Team::ask(const std::string& call, const Json& body, Deadline deadline) const {
  return ask(call, [&](size_t /*worker*/) { return body; }, deadline);
}

void Team::tell(const std::string& call, const Json& body) const {
  try {
    ask(call, body, after(0.4));  // two of these fit into the time that a trainer leaves us
  } catch (const Error&) {
    return;
  }
}

}  // namespace weightsync::server_side
