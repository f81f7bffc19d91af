// Tracks which engines are listed, and polls each for the version that it serves.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "sync/delivery/catch_up_policy.h"
#include "sync/delivery/fleet.h"

namespace weightsync {

using ListUrls = std::function<std::vector<std::string>()>;

/// Normalises the URLs and removes duplicates, keeping their order.
std::vector<std::string> distinct_urls(const std::vector<std::string>& given);
/// Returns the engine at a URL. It has a `control` only if this rank `makes_calls`.
EngineHandle engine_at(const std::string& url, const Token& token, bool makes_calls,
                       const std::string& serve_as = "");

/// Thread-safe, with no thread of its own: CatchUp's thread drives the polling. No call to an
/// engine is made with `mutex_` held.
class HealthMonitor {
 public:
  struct Options {
    std::vector<std::string> urls;
    ListUrls list;                  // set if the list of engines can change
    std::set<std::string> ignored;  // URLs of stock engines
    Token token;
    double timeout = 60;
    /// Receives each engine's place in the version order, before we acknowledge it to the engine.
    std::function<void(const VersionOrder&)> on_order;
    std::string serve_as;
  };
  explicit HealthMonitor(Options options) : options_(std::move(options)) {
    set_urls(options_.urls);
  }

  /// Reuses the controls of engines that are already connected, because finding a vLLM's receiver
  /// takes several calls, and so that the polls keep the updates' connection open. Call it before
  /// the first poll.
  void reuse_controls(const std::vector<EngineHandle>& engines);

  EngineHandle engine_at(const std::string& url, bool makes_calls) const {
    return weightsync::engine_at(url, options_.token, makes_calls, options_.serve_as);
  }
  /// Lists the engines again, and returns their sorted URLs. If listing fails, returns the previous
  /// list.
  std::vector<std::string> urls();
  /// Polls each engine with a `watch` call. Only one thread may poll at a time.
  void poll_all(const Credentials& ours);
  /// Ends our run's claim on the engines.
  void leave(const Credentials& ours);
  /// Seconds between two polls.
  double interval() const { return std::clamp(options_.timeout / 20, 0.02, 1.0); }

  std::optional<HealthReport> health(const std::string& url) const;
  /// Call it after a poll. Returns the result of CatchUpPolicy::behind, without the engines whose
  /// last catch-up was too recent. Retries back off exponentially.
  std::vector<std::string> behind(const OfferedVersion& offered);
  std::vector<std::string> serving(const Version& version) const;
  bool is_replaced(const VersionOrder& order) const;

 private:
  struct MonitoredEngine {
    Control control;
    bool is_found = false;  // if not, the next poll may have to look for vLLM's plugin
    std::optional<HealthReport> health;
    std::string tried;  // the id of the version last tried in a catch-up
    int tries = 0;
    Deadline next_try;
  };

  /// `renewed` is when the previous poll began.
  void poll_engine(const std::string& url, const Credentials& ours, Clock::time_point renewed);
  void set_urls(std::vector<std::string> urls);
  void leave(const Credentials& ours, const std::vector<std::string>& staying);

  const Options options_;
  std::timed_mutex list_mutex_;
  std::string last_list_error_;
  mutable std::mutex mutex_;
  std::vector<std::string> urls_;
  std::map<std::string, MonitoredEngine> monitored_;
  CatchUpPolicy policy_;
  Clock::time_point last_poll_ = Clock::now();  // when the last poll began
  std::atomic<bool> lease_lapsed_ = false;      // since `behind` was last called
};

}  // namespace weightsync
