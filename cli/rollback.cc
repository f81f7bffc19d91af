// Rolls several engines back together. server_side/coordinator/coordinator_rollback.cc describes
// the calls.
#include <iostream>

#include "cli/progress.h"
#include "cli/source.h"
#include "sync/base/in_parallel.h"
#include "sync/checkpoint/listing.h"
#include "sync/engines/engine_control.h"
#include "sync/net/socket.h"

namespace weightsync::cli {
namespace {

constexpr double kTimeToCommit = 5;  // seconds, which a hold must still last when the commits begin

struct WayBack {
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
    if (each.record && each.record->exported == "model" &&
        is_same_version(version, each.record->step, each.record->version_id)) {
      return each.path;
    }
  }
  return std::nullopt;
}

Error nothing_rolled_back(const std::string& url, const std::exception& cause) {
  return restated(cause, cat("nothing was rolled back, because of ", url, ": "));
}

void add_way_back(const Address& address, const Access& access, std::vector<WayBack>& ways) {
  WayBack way{address.url(), engine_control(address, access.token)};
  way.status = way.control("", nullptr, after(access.timeout));
  const auto is_the_same = [&](const WayBack& other) {
    return other.status.at("instance") == way.status.at("instance");
  };
  if (std::ranges::any_of(ways, is_the_same)) return;
  if (way.status.contains("relay"))
    throw Error(
        cat("it is a relay. Name its engines: ", dump_json(way.status["relay"]["engines"])));
  if (way.version().is_null()) throw Error("it has no earlier version to go back to");
  if (!ways.empty() && !is_same_version(ways.front().version(), way.version().at("version"),
                                        way.version().at("version_id"))) {
    throw Error(cat("it would go back to step ", way.version()["version"], ", and ",
                    ways.front().url, " to another version, of step ",
                    ways.front().version()["version"], ". Push one checkpoint to all"));
  }
  way.is_from_memory = way.version().at("held");
  ways.push_back(std::move(way));
}

// An engine that swaps in place is written only once all have paused, and every other engine has
// the version ready.
class Rollback {
 public:
  Rollback(std::vector<WayBack> ways, const Access& access)
      : ways_(std::move(ways)), access_(access) {}

  /// Returns the exit status. It throws only if no engine was told to swap.
  int run(const std::string& from, bool as_json) {
    std::optional<Error> failure;
    try {
      restage(from);
      push_where(
          [](const WayBack& way) { return !way.is_from_memory && !way.is_written_in_place(); },
          [&] {
            hold();
            push_where(&WayBack::is_written_in_place, [&] { begin_commits(); });
          });
    } catch (const std::exception& cause) {
      failure = restated(cause);
    }
    const int status = commits_.valid() ? end_commits() : 0;
    if (failure) {
      in_parallel(ways_.size(), [&](size_t i) { call(ways_[i], "abort"); });
      if (!has_begun_) throw Error(*failure);
      std::cerr << printable(cat("weightsync: ", failure->what())) << '\n';
    }
    print_served(served_, as_json);
    return failure ? 1 : status;
  }

 private:
  Json call(const WayBack& way, const std::string& name, Json body = Json::object()) const {
    const Deadline deadline = after(access_.timeout);
    body.update({{"rollback", name_}, {"timeout", callee_timeout(deadline)}});
    return way.control(name, body, deadline);
  }

  void restage(const std::string& from) {
    const Json& version = ways_.front().version();
    const std::optional<Path> checkpoint = checkpoint_of(version, from);
    const auto failures = in_parallel(ways_.size(), [&](size_t i) {
      if (ways_[i].is_from_memory)
        call(ways_[i], "restage", {{"version_id", ways_[i].version()["version_id"]}});
    });
    for (size_t i = 0; i < ways_.size(); ++i) {
      if (failures[i] && !checkpoint)
        throw nothing_rolled_back(ways_[i].url, error_of(failures[i]));
      if (failures[i]) ways_[i].is_from_memory = false;
      if (ways_[i].is_from_memory || checkpoint) continue;
      throw nothing_rolled_back(
          ways_[i].url,
          Error(cat("it no longer holds step ", version.at("version"),
                    from.empty() ? ". Add --from with the run's checkpoints, or push one of them"
                                 : cat(", and ", from, " has no checkpoint of that version"))));
    }
    if (!std::ranges::all_of(ways_, &WayBack::is_from_memory)) source_ = source_in(*checkpoint);
  }

  /// `before_commit` runs once those engines have staged the checkpoint, even if there are none.
  void push_where(const std::function<bool(const WayBack&)>& is_meant,
                  const std::function<void()>& before_commit) {
    PushArguments arguments{.force = true, .rollback = name_};
    for (const WayBack& way : ways_) {
      if (is_meant(way)) arguments.urls.push_back(way.url);
    }
    if (arguments.urls.empty()) return before_commit();
    std::exception_ptr reason;  // which says more than the push would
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
      throw restated(cause, has_begun_ ? "" : "nothing was rolled back: ");
    }
  }

  void hold() {
    const Progress progress("Pausing the engines");
    const bool writes_in_place = std::ranges::any_of(ways_, &WayBack::is_written_in_place);
    const double seconds = access_.timeout * (writes_in_place ? 2 : 1) + 2 * kTimeToCommit;
    held_until_ = after(seconds);
    const auto failures = in_parallel(ways_.size(), [&](size_t i) {
      call(ways_[i], "hold",
           {{"seconds", seconds}, {"before_stage", ways_[i].is_written_in_place()}});
    });
    for (size_t i = 0; i < ways_.size(); ++i) {
      if (failures[i]) throw nothing_rolled_back(ways_[i].url, error_of(failures[i]));
    }
  }

  void begin_commits() {
    if (seconds_until(held_until_) < kTimeToCommit)
      throw Error("nothing was rolled back, as the engines took too long. Raise --timeout");
    has_begun_ = true;
    commits_ = std::async(std::launch::async, [this] {
      return in_parallel(ways_.size(), [&](size_t i) {
        if (ways_[i].is_from_memory)
          repeat_if_unanswered([&] { return call(ways_[i], "rollback"); });
      });
    });
  }

  int end_commits() {
    const std::vector<std::exception_ptr> failures = commits_.get();
    for (size_t i = 0; i < ways_.size(); ++i) {
      if (failures[i]) {
        std::cerr << printable(cat("weightsync: cannot roll ", ways_[i].url,
                                   " back: ", error_of(failures[i]).what()))
                  << '\n';
      } else if (ways_[i].is_from_memory) {
        served_.push_back({{"url", ways_[i].url},
                           {"version", ways_[i].version().at("version")},
                           {"transport", nullptr},
                           {"bytes_sent", 0}});
      }
    }
    std::ranges::sort(served_.get_ref<Json::array_t&>(), {}, [&](const Json& engine) {
      return std::ranges::find(ways_, engine["url"].get<std::string>(), &WayBack::url);
    });
    return std::ranges::count(failures, nullptr) == std::ssize(failures) ? 0 : 1;
  }

  std::vector<WayBack> ways_;
  const Access& access_;
  const std::string name_ = random_key();
  std::optional<Source> source_;
  Deadline held_until_;
  bool has_begun_ = false;  // to commit
  std::future<std::vector<std::exception_ptr>> commits_;
  Json served_ = Json::array();
};

}  // namespace

int rollback(const std::vector<std::string>& urls, const std::string& from, const Access& access,
             bool as_json) {
  std::vector<WayBack> ways;
  for (const std::string& url : urls) {
    const Address address = Address::parse(url);
    try {
      add_way_back(address, access, ways);
    } catch (const std::exception& error) {
      throw nothing_rolled_back(address.url(), error);
    }
  }
  return Rollback(std::move(ways), access).run(from, as_json);
}

}  // namespace weightsync::cli
