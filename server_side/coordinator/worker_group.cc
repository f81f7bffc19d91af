#include "server_side/coordinator/worker_group.h"

#include <set>

#include "sync/base/in_parallel.h"

namespace weightsync::server_side {
namespace {

Error cause_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const Unreachable&) {
    return {Error::kEngine, "it has gone. Restart all of the engine's workers"};
  } catch (const std::exception& error) {
    return restated(error);
  }
}

}  // namespace

std::vector<Json> WorkerGroup::ask(const std::string& call,
                                   const std::function<Json(size_t)>& body_for,
                                   Deadline deadline) const {
  const double timeout = size() > 1 ? callee_timeout(deadline) : seconds_until(deadline);
  std::vector<Json> answers(size());
  const auto failures = in_parallel(size(), [&](size_t worker) {
    Json body = body_for(worker);
    body["timeout"] = timeout;
    answers[worker] =
        worker == 0 ? own_->control(call, body) : others_[worker - 1](call, body, deadline);
  });
  // Report several distinct errors, since one worker may have failed only because another did.
  constexpr size_t kMostShown = 3;
  std::set<std::string> causes;
  std::optional<Error> all;
  for (size_t worker = 0; worker < size() && causes.size() < kMostShown; ++worker) {
    if (!failures[worker]) continue;
    const Error cause = cause_of(failures[worker]);
    if (!causes.insert(cause.what()).second) continue;
    all = restated(cause, (all ? cat(all->what(), "; ") : "") + prefix(worker),
                   all.value_or(cause).kind());
  }
  if (all) throw Error(*all);
  return answers;
}

std::vector<Json> WorkerGroup::ask(const std::string& call, const Json& body,
                                   Deadline deadline) const {
  return ask(call, [&](size_t /*worker*/) { return body; }, deadline);
}

void WorkerGroup::tell(const std::string& call, const Json& body) const {
  try {
    // Two such calls fit into the margin between the coordinator's deadline and the trainer's.
    ask(call, body, after(0.4));
  } catch (const Error&) {
    return;
  }
}

std::vector<std::string> digests_in(const Catalog& catalog, const std::vector<Json>& answers) {
  std::vector<std::vector<DigestSum>> sums(answers.size());
  std::ranges::transform(answers, sums.begin(), sums_in);
  return digests_across(catalog.layout, catalog.tensors, sums);
}

std::vector<size_t> mismatched_tensors(const Catalog& catalog, const std::vector<Json>& answers,
                                       const std::vector<std::string>& digests) {
  const auto has_sums = [](const Json& answer) { return answer.contains("sums"); };
  const std::vector<std::string> found = std::ranges::all_of(answers, has_sums)
                                             ? digests_in(catalog, answers)
                                             : std::vector<std::string>(digests.size());
  std::vector<size_t> wrong;
  for (size_t i = 0; i < digests.size(); ++i) {
    if (!digests[i].empty() && found[i] != digests[i]) wrong.push_back(i);
  }
  return wrong;
}

}  // namespace weightsync::server_side
