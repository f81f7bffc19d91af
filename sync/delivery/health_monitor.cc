#include "sync/delivery/health_monitor.h"

#include <cmath>

#include "sync/base/in_parallel.h"
#include "sync/base/log.h"
#include "sync/engines/engine_control.h"

namespace weightsync {
namespace {

constexpr double kPollTimeout = 2;       // seconds
constexpr double kFirstPollTimeout = 5;  // vLLM answers only between two of its steps
constexpr double kTimerSlack = 0.2;
constexpr double kMaxRetryDelay = 60;  // seconds between two tries to catch an engine up

}  // namespace

std::vector<std::string> distinct_urls(const std::vector<std::string>& given) {
  std::vector<std::string> urls;
  std::set<std::string> seen;
  for (const std::string& text : given) {
    const Address address = Address::parse(text);
    // Other names are not resolved, as a proxy may serve several engines at one address.
    Address plain = address;
    if (plain.host == "localhost") plain.host = "127.0.0.1";
    if (seen.insert(plain.url()).second) urls.push_back(address.url());
  }
  return urls;
}

EngineHandle engine_at(const std::string& url, const Token& token, bool makes_calls,
                       const std::string& serve_as) {
  const Address address = Address::parse(url);
  return {address.url(), address.host,
          makes_calls ? engine_control(address, token, serve_as) : nullptr, true};
}

void HealthMonitor::reuse_controls(const std::vector<EngineHandle>& engines) {
  const std::lock_guard lock(mutex_);
  for (const EngineHandle& engine : engines)
    monitored_[engine.name] = {.control = engine.control, .is_found = engine.control != nullptr};
}

void HealthMonitor::set_urls(std::vector<std::string> urls) {
  std::erase_if(urls, [&](const std::string& url) { return options_.ignored.contains(url); });
  std::ranges::sort(urls);
  const std::lock_guard lock(mutex_);
  urls_ = std::move(urls);
}

std::vector<std::string> HealthMonitor::urls() {
  // Another thread may hang in `list`, so the lock has a timeout.
  if (const std::unique_lock list_lock(list_mutex_, after(kPollTimeout).time());
      list_lock && options_.list) {
    try {
      set_urls(distinct_urls(options_.list()));
      last_list_error_.clear();
    } catch (const std::exception& error) {
      if (std::exchange(last_list_error_, error.what()) != error.what())
        log::warning("the engines stay as they were, as listing them has failed: ", error.what());
    }
  }
  const std::lock_guard lock(mutex_);
  return urls_;
}

void HealthMonitor::leave(const Credentials& ours) {
  leave(ours, {});
}

// Forgets every engine that is not in `staying`, which is sorted, and ends our claim on it.
void HealthMonitor::leave(const Credentials& ours, const std::vector<std::string>& staying) {
  std::vector<Control> left;
  std::unique_lock lock(mutex_);
  std::erase_if(monitored_, [&](const auto& each) {
    if (std::ranges::binary_search(staying, each.first)) return false;
    policy_.forget(each.first);
    if (!ours.run_id.empty()) left.push_back(engine_at(each.first, true).control);
    return true;
  });
  lock.unlock();
  in_parallel(left.size(), [&](size_t i) {
    ask(left[i], calls::kLeave, {.incarnation = ours.incarnation, .sender = ours.sender},
        after(kReplySeconds));
  });
}

void HealthMonitor::poll_engine(const std::string& url, const Credentials& ours,
                                Clock::time_point renewed) {
  std::unique_lock lock(mutex_);
  MonitoredEngine& before = monitored_[url];
  if (!before.control) before.control = engine_at(url, true).control;
  const Control control = before.control;
  const bool is_found = std::exchange(before.is_found, false);
  policy_.note_silence(url);
  lock.unlock();
  const double timeout = std::min(options_.timeout, is_found ? kPollTimeout : kFirstPollTimeout);
  const Clock::time_point asked = Clock::now();
  Json answer;
  const auto failure =
      failure_of([&] { answer = ask(control, calls::kWatch, {ours.sender}, after(timeout)); });
  // An engine that lets the call time out counts as dead. Any other delay is our own, and may have
  // let our watch lease lapse.
  const bool has_timed_out = failure && std::abs(seconds_since(asked) - timeout) < kTimerSlack;
  if (!has_timed_out && seconds_since(renewed) > kWatchLease) lease_lapsed_ = true;
  if (failure) return;
  const EngineState state = EngineState::from(answer, clock_reading(asked));

  lock.lock();
  MonitoredEngine& monitored = monitored_[url];
  monitored.is_found = true;
  monitored.health = {asked, answer.value("link", "none") != "none"};
  policy_.note(url, state);
  lock.unlock();
  if (options_.on_order) options_.on_order(state.order);
  if (answer.contains("acknowledge"))
    ask(control, calls::kWatch, {ours.sender, answer["acknowledge"]}, after(timeout));
}

void HealthMonitor::poll_all(const Credentials& ours) {
  const std::vector<std::string> listed = urls();
  leave(ours, listed);
  const Clock::time_point renewed = std::exchange(last_poll_, Clock::now());
  if (seconds_since(renewed) > kWatchLease) lease_lapsed_ = true;
  in_parallel(listed.size(), [&](size_t i) { poll_engine(listed[i], ours, renewed); });
}

std::optional<HealthReport> HealthMonitor::health(const std::string& url) const {
  const std::lock_guard lock(mutex_);
  const auto found = monitored_.find(url);
  return found == monitored_.end() ? std::nullopt : found->second.health;
}

std::vector<std::string> HealthMonitor::serving(const Version& version) const {
  const std::lock_guard lock(mutex_);
  return policy_.serving(version);
}

bool HealthMonitor::is_replaced(const VersionOrder& order) const {
  const std::lock_guard lock(mutex_);
  return policy_.is_replaced(order);
}

std::vector<std::string> HealthMonitor::behind(const OfferedVersion& offered) {
  const std::string id = offered.version.id();
  std::vector<std::string> urls;
  const std::lock_guard lock(mutex_);
  const std::vector<std::string> lacking = policy_.behind(offered, lease_lapsed_.exchange(false));
  for (auto& [url, seen] : monitored_) {
    const bool is_behind = std::ranges::binary_search(lacking, url);
    if (!is_behind || seen.tried != id) seen.tries = 0;
    if (!is_behind || (seen.tries > 0 && Clock::now() < seen.next_try)) continue;
    seen.tried = id;
    seen.next_try =
        after(std::min(kMaxRetryDelay, std::ldexp(interval(), std::min(++seen.tries, 20))));
    urls.push_back(url);
  }
  return urls;
}

}  // namespace weightsync
