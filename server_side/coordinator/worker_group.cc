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

void WorkerGroup::require_reachable() const {
  const Deadline deadline = after(kGraceSeconds);
  on_each([&](size_t worker) {
    if (worker == 0 || others_[worker - 1].host.empty()) return;
    try {
      ask_one(worker, worker_calls::kStatus, {}, deadline);
    } catch (const Error& error) {
      throw Error(cat("worker 0 cannot call it (", error.what(),
                      "). An engine's hosts must reach each other on any port"));
    }
  });
}

void WorkerGroup::repeat_between_hosts(
    const std::function<void(const Control&, Deadline)>& call) const {
  std::vector<Control> remote;
  for (const Other& other : others_) {
    if (!other.host.empty()) remote.push_back(other.control);
  }
  if (remote.empty()) return;
  const std::lock_guard lock(repeats_->mutex);
  repeats_->running.remove_if([](const auto& repeat) { return join(repeat, Clock::now()); });
  repeats_->running.push_back(std::async(std::launch::async, [call, remote] {
    const Deadline deadline = after(kGraceSeconds);
    in_parallel(remote.size(), [&](size_t i) { call(remote[i], deadline); });
  }));
}

std::string WorkerGroup::prefix(size_t worker) const {
  if (size() == 1) return "";
  const bool is_remote = worker > 0 && !others_[worker - 1].host.empty();
  return cat("worker ", worker, is_remote ? " at " + others_[worker - 1].host : "", ": ");
}

void WorkerGroup::on_each(const std::function<void(size_t worker)>& step) const {
  const auto failures = in_parallel(size(), step);
  // Report several distinct errors, since one worker may have failed only because another did.
  constexpr size_t kMostShown = 3;
  std::vector<std::pair<size_t, Error>> failed;
  for (size_t worker = 0; worker < size(); ++worker) {
    if (failures[worker]) failed.emplace_back(worker, cause_of(failures[worker]));
  }
  // The senders disconnect from all workers when one fails, so that error comes last.
  std::ranges::sort(failed, {}, [](const auto& each) {
    const std::string_view text = each.second.what();
    return std::pair(text.ends_with("the connection was closed"), each.first);
  });
  std::set<std::string> causes;
  std::optional<Error> all;
  for (const auto& [worker, cause] : failed) {
    if (causes.size() == kMostShown || !causes.insert(cause.what()).second) continue;
    all = restated(cause, (all ? cat(all->what(), "; ") : "") + prefix(worker),
                   all.value_or(cause).kind());
  }
  if (all) throw Error(*all);
}

}  // namespace weightsync::server_side
