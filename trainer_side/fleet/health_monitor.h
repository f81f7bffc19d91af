// Knows which engines there are, and what each serves. Thread-safe.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "trainer_side/fleet/catch_up_policy.h"
#include "trainer_side/fleet/fleet.h"

namespace weightsync::trainer_side {

using ListUrls = std::function<std::vector<std::string>()>;

/// In their one spelling, once each, and in the order given.
std::vector<std::string> distinct_urls(const std::vector<std::string>& given);
Engine engine_at(const std::string& url, const Token& token, bool makes_calls);

class HealthMonitor {
 public:
  struct Options {
    std::vector<std::string> urls;
    ListUrls list;                  // if they can change
    std::set<std::string> ignored;  // stock engines
    Token token;
    double timeout = 60;
    /// Gets each engine's place in the order, before the engine is told that we know of it.
    std::function<void(const VersionOrder&)> on_order;
  };
  explicit HealthMonitor(Options options) : options_(std::move(options)) { keep(options_.urls); }

  /// Before the first look: these have been found already, which costs a vLLM several calls.
  void know(const std::vector<Engine>& engines);

  const Token& token() const { return options_.token; }
  /// Asks for them anew, and sorts them. If that fails, they stay as they were.
  std::vector<std::string> urls();
  /// Calls `watch` on each engine. One thread at a time may look.
  void look(const Credentials& ours);
  /// Ends our run's claim on the engines.
  void leave(const Credentials& ours);
  /// Seconds from one look to the next.
  double interval() const { return std::clamp(options_.timeout / 20, 0.02, 1.0); }

  std::optional<HealthReport> health(const std::string& url) const;
  /// After a look: those of CatchUpPolicy::behind that have not been tried too lately.
  std::vector<std::string> behind(const OfferedVersion& offered);
  bool is_replaced(const VersionOrder& order) const;

 private:
  struct MonitoredEngine {
    Control control;
    std::optional<HealthReport> health;
    std::string tried;  // the version
    int tries = 0;
    Deadline next_try;
  };

  /// `renewed` is when the look before began.
  void look_at(const std::string& url, const Credentials& ours, Clock::time_point renewed);
  void keep(std::vector<std::string> urls);
  void leave(const Credentials& ours, const std::vector<std::string>& staying);

  const Options options_;
  std::timed_mutex listing_;
  std::string complaint_;
  mutable std::mutex mutex_;
  std::vector<std::string> urls_;
  std::map<std::string, MonitoredEngine> monitored_;
  CatchUpPolicy policy_;
  Clock::time_point last_look_ = Clock::now();  // when it began
  std::atomic<bool> lease_lapsed_ = false;      // since `behind` was last called
};

}  // namespace weightsync::trainer_side
