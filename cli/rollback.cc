// `weightsync rollback`: rolls several engines back together.
// server_side/coordinator/coordinator_rollback.cc describes the calls.
#include <iostream>

#include "cli/source.h"
#include "cli/stores.h"
#include "sync/base/in_parallel.h"
#include "sync/base/progress.h"
#include "sync/checkpoint/listing.h"
#include "sync/engines/engine_control.h"
#include "sync/net/socket.h"
#include "sync/store/objects.h"

namespace weightsync::cli {
namespace {

// The seconds for which the engines' pause must still last when the commits begin.
constexpr double kTimeToCommit = 5;

// One engine, and how it gets its previous version back.
struct RollbackTarget {
  std::string url;
  Control control;
  Json status;
  bool is_from_memory = false;  // or else from the checkpoint

  const Json& version() const { return status.at("previous"); }
  bool is_written_in_place() const { return !is_from_memory && status.at("swap") == "in_place"; }
};

std::optional<Path> checkpoint_of(const Json& version, const std::string& from) {
  if (from.empty()) return std::nullopt;
  for (const FolderEntry& each : list_checkpoints(from)) {
    if (each.metadata && each.metadata->exported == "model" &&
        is_same_version(version, each.metadata->step, each.metadata->version_id)) {
      return each.path;
    }
  }
  return std::nullopt;
}

Error nothing_rolled_back(const std::string& url, const std::exception& cause) {
  return restated(cause, cat("nothing was rolled back, because of ", url, ": "));
}

void add_target(const Address& address, const CallOptions& access,
                std::vector<RollbackTarget>& targets) {
  RollbackTarget target{address.url(), engine_control(address, access.token)};
  target.status = ask(target.control, calls::kStatus, {}, after(access.timeout));
  const auto is_the_same = [&](const RollbackTarget& other) {
    return other.status.at("instance") == target.status.at("instance");
  };
  if (std::ranges::any_of(targets, is_the_same)) return;
  if (target.status.contains("relay"))
    throw Error(
        cat("it is a relay. Name its engines: ", dump_json(target.status["relay"]["engines"])));
  if (!target.status.at("rolled_back").is_null() && target.version().is_null())
    throw Error("it has no earlier version, as it goes back only one. Push a checkpoint");
  if (target.version().is_null()) throw Error("it has no earlier version to go back to");
  if (!targets.empty() &&
      !is_same_version(targets.front().version(), target.version().at("version"),
                       target.version().at("version_id"))) {
    throw Error(cat("it would go back to step ", target.version()["version"], ", and ",
                    targets.front().url, " to another version, of step ",
                    targets.front().version()["version"], ". Push one checkpoint to all"));
  }
  target.is_from_memory = target.version().at("held");
  targets.push_back(std::move(target));
}

// Rolls back in steps, so that all engines switch together:
// 1. Engines that still hold the previous version verify it (`restage`).
// 2. The others stage it from the checkpoint, except for those that swap in place.
// 3. All engines pause (`hold`).
// 4. The engines that swap in place receive the checkpoint. They come last, once all engines have
//    paused and every other engine has the version ready.
// 5. All engines commit. The pushes commit on the calling thread, and the `rollback` calls run in
//    the background (`commits_`).
class Rollback {
 public:
  Rollback(std::vector<RollbackTarget> targets, const CallOptions& access)
      : targets_(std::move(targets)), access_(access) {}

  /// Returns the exit status. It throws only if no engine was told to swap.
  int run(const std::string& from, bool as_json) {
    std::optional<Error> failure;
    try {
      restage(from);
      push_where(
          [](const RollbackTarget& target) {
            return !target.is_from_memory && !target.is_written_in_place();
          },
          [&] {
            hold();
            push_where(&RollbackTarget::is_written_in_place, [&] { begin_commits(); });
          });
    } catch (const std::exception& cause) {
      failure = restated(cause);
    }
    const int status = commits_.valid() ? end_commits() : 0;
    if (failure) {
      in_parallel(targets_.size(), [&](size_t i) { call(targets_[i], calls::kAbortRollback); });
      if (!has_begun_commits_) throw Error(*failure);
      std::cerr << printable(cat("weightsync: ", failure->what())) << '\n';
    }
    print_served(served_, as_json);
    return failure ? 1 : status;
  }

 private:
  template <typename Answer>
  void call(const RollbackTarget& target, Call<RollbackRequest, Answer> call,
            RollbackRequest request = {}) const {
    request.rollback = rollback_id_;
    ask(target.control, call, request, after(access_.timeout));
  }

  void restage(const std::string& from) {
    const Json& version = targets_.front().version();
    const std::optional<Path> checkpoint = checkpoint_of(version, from);
    const auto failures = in_parallel(targets_.size(), [&](size_t i) {
      if (targets_[i].is_from_memory)
        call(targets_[i], calls::kRestage, {.version_id = targets_[i].version()["version_id"]});
    });
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (failures[i] && !checkpoint)
        throw nothing_rolled_back(targets_[i].url, error_of(failures[i]));
      if (failures[i]) targets_[i].is_from_memory = false;
      if (targets_[i].is_from_memory || checkpoint) continue;
      throw nothing_rolled_back(
          targets_[i].url,
          Error(cat("it no longer holds step ", version.at("version"),
                    from.empty() ? ". Add --from with the run's checkpoints, or push one of them"
                                 : cat(", and ", from,
                                       " has no checkpoint that weightsync saved of that version. "
                                       "If it came from another folder, push that again"))));
    }
    if (!std::ranges::all_of(targets_, &RollbackTarget::is_from_memory))
      source_ = source_in(*checkpoint);
  }

  /// Pushes the checkpoint to the selected engines. `before_commit` runs once they have staged it,
  /// even if none is selected.
  void push_where(const std::function<bool(const RollbackTarget&)>& is_selected,
                  const std::function<void()>& before_commit) {
    PushArguments arguments{.force = true, .rollback = rollback_id_};
    for (const RollbackTarget& target : targets_) {
      if (is_selected(target)) arguments.urls.push_back(target.url);
    }
    if (arguments.urls.empty()) return before_commit();
    std::exception_ptr reason;  // the callback's error says more than the push's error would
    arguments.before_commit = [&] {
      try {
        before_commit();
      } catch (const std::exception&) {
        reason = std::current_exception();
        throw;
      }
    };
    try {
      for (const Json& engine : push(*source_, arguments, access_)) served_.push_back(engine);
    } catch (const std::exception& cause) {
      if (reason) std::rethrow_exception(reason);
      throw restated(cause, has_begun_commits_ ? "" : "nothing was rolled back: ");
    }
  }

  void hold() {
    const Progress progress("Pausing the engines");
    const bool writes_in_place =
        std::ranges::any_of(targets_, &RollbackTarget::is_written_in_place);
    const double seconds = access_.timeout * (writes_in_place ? 2 : 1) + 2 * kTimeToCommit;
    held_until_ = after(seconds);
    const auto failures = in_parallel(targets_.size(), [&](size_t i) {
      call(targets_[i], calls::kHold,
           {.seconds = seconds, .before_stage = targets_[i].is_written_in_place()});
    });
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (failures[i]) throw nothing_rolled_back(targets_[i].url, error_of(failures[i]));
    }
  }

  void begin_commits() {
    if (seconds_until(held_until_) < kTimeToCommit)
      throw Error("nothing was rolled back, as the engines took too long. Raise --timeout");
    has_begun_commits_ = true;
    commits_ = std::async(std::launch::async, [this] {
      return in_parallel(targets_.size(), [&](size_t i) {
        if (targets_[i].is_from_memory)
          repeat_if_unanswered([&] { call(targets_[i], calls::kRollback); });
      });
    });
  }

  int end_commits() {
    const std::vector<std::exception_ptr> failures = commits_.get();
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (failures[i]) {
        std::cerr << printable(cat("weightsync: cannot roll ", targets_[i].url,
                                   " back: ", error_of(failures[i]).what()))
                  << '\n';
      } else if (targets_[i].is_from_memory) {
        served_.push_back({{"url", targets_[i].url},
                           {"version", targets_[i].version().at("version")},
                           {"transport", nullptr},
                           {"bytes_sent", 0},
                           {"source", nullptr}});
      }
    }
    std::ranges::sort(served_.get_ref<Json::array_t&>(), {}, [&](const Json& engine) {
      return std::ranges::find(targets_, engine["url"].get<std::string>(), &RollbackTarget::url);
    });
    return std::ranges::count(failures, nullptr) == std::ssize(failures) ? 0 : 1;
  }

  std::vector<RollbackTarget> targets_;
  const CallOptions& access_;
  const std::string rollback_id_ = random_key();
  std::optional<Source> source_;
  Deadline held_until_;
  bool has_begun_commits_ = false;
  std::future<std::vector<std::exception_ptr>> commits_;
  Json served_ = Json::array();
};

}  // namespace

int rollback(const std::vector<std::string>& urls, const std::string& from,
             const CallOptions& access, bool as_json) {
  if (std::ranges::any_of(urls, names_a_store)) {
    if (urls.size() > 1 || !from.empty())
      throw Error("a store is rolled back alone, with no engine and no --from");
    return roll_store_back(urls.front(), access, as_json);
  }
  if (is_storage_url(from))
    throw Error("--from needs a folder. `checkpoints --copy-to` downloads one");
  std::vector<RollbackTarget> targets;
  for (const std::string& url : urls) {
    const Address address = Address::parse(url);
    try {
      add_target(address, access, targets);
    } catch (const std::exception& error) {
      throw nothing_rolled_back(address.url(), error);
    }
  }
  return Rollback(std::move(targets), access).run(from, as_json);
}

}  // namespace weightsync::cli
