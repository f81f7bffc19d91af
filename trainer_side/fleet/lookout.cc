#include "trainer_side/fleet/lookout.h"

#include <cmath>

#include "sync/engine_control.h"
#include "sync/in_parallel.h"
#include "sync/log.h"

namespace weightsync::trainer_side {
namespace {

constexpr double kPatience = 2;        // seconds, for a status
constexpr double kPatienceToMeet = 5;  // vLLM answers between two of its steps
constexpr double kLongestPause = 60;   // between two tries to catch an engine up

Json field(const Json& status, const char* pointer) {
  const Json::json_pointer at(pointer);
  return status.contains(at) ? status[at] : Json();
}

bool has_had(const Json& status, const Version& version) {
  return field(status, "/newest/incarnation") == version.incarnation &&
         field(status, "/newest/sequence") >= version.sequence;
}

bool lacks(const Json& status, const Version& version) {
  return field(status, "/state") == "broken" ||
         (!has_had(status, version) && field(status, "/digest") != version.digest);
}

// By a rollback or a push, or by a later version.
bool has_moved_on(const Json& status, const Version& version) {
  const Json served = field(status, "/version_id");
  return has_had(status, version) && !served.is_null() && served != version.id();
}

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

Engine engine_at(const std::string& url, const Token& token, bool makes_calls) {
  const Address address = Address::parse(url);
  return {address.url(), address.host, makes_calls ? engine_control(address, token) : nullptr,
          true};
}

void Lookout::know(const std::vector<Engine>& engines) {
  const std::lock_guard lock(mutex_);
  for (const Engine& engine : engines) sightings_[engine.name].control = engine.control;
}

void Lookout::keep(std::vector<std::string> urls) {
  std::erase_if(urls, [&](const std::string& url) { return options_.ignored.contains(url); });
  std::ranges::sort(urls);
  const std::lock_guard lock(mutex_);
  urls_ = std::move(urls);
}

std::vector<std::string> Lookout::urls() {
  // The other thread's call may hang.
  if (const std::unique_lock turn(listing_, after(kPatience)); turn && options_.list) {
    try {
      keep(distinct_urls(options_.list()));
      complaint_.clear();
    } catch (const std::exception& error) {
      if (std::exchange(complaint_, error.what()) != error.what())
        log::warning("the engines stay as they were, as listing them has failed: ", error.what());
    }
  }
  const std::lock_guard lock(mutex_);
  return urls_;
}

void Lookout::leave(const Credentials& ours) {
  leave(ours, {});
}

// It forgets all but those that are staying.
void Lookout::leave(const Credentials& ours, const std::vector<std::string>& staying) {
  std::vector<Control> left;
  std::unique_lock lock(mutex_);
  std::erase_if(sightings_, [&](const auto& each) {
    if (std::ranges::binary_search(staying, each.first)) return false;
    const Sighting& seen = each.second;
    if (!ours.run_id.empty() &&
        (seen.tries > 0 || field(seen.status, "/trainer/incarnation") == ours.incarnation))
      left.push_back(engine_control(Address::parse(each.first), options_.token));
    return true;
  });
  lock.unlock();
  in_parallel(left.size(),
              [&](size_t i) { left[i]("leave", {{"incarnation", ours.incarnation}}, after(1)); });
}

void Lookout::look(const Credentials& ours) {
  const std::vector<std::string> listed = urls();
  leave(ours, listed);
  in_parallel(listed.size(), [&](size_t i) {
    std::unique_lock lock(mutex_);
    Sighting& sighting = sightings_[listed[i]];
    // After a failure it is found anew, as it may have come back on other ports.
    Control control = std::exchange(sighting.control, nullptr);
    sighting.status = nullptr;
    lock.unlock();
    const double patience = control ? kPatience : kPatienceToMeet;
    if (!control) control = engine_control(Address::parse(listed[i]), options_.token);
    const Clock::time_point asked = Clock::now();
    Json status = control("", nullptr, after(std::min(options_.timeout, patience)));
    const bool is_ours = field(status, "/trainer/incarnation") == ours.incarnation;
    lock.lock();
    sighting.control = control;
    sighting.news = {asked, is_ours && field(status, "/trainer_connected") == true};
    sighting.is_taken =
        !is_ours && (sighting.is_taken || field(status, "/trainer/epoch") > ours.epoch);
    sighting.status = std::move(status);
  });
}

std::optional<News> Lookout::news(const std::string& url) const {
  const std::lock_guard lock(mutex_);
  const auto found = sightings_.find(url);
  return found == sightings_.end() ? std::nullopt : found->second.news;
}

std::vector<std::string> Lookout::behind(const Version& version) {
  std::vector<std::string> urls;
  const std::lock_guard lock(mutex_);
  const auto outdates = [&](const auto& each) {
    return each.second.is_taken || has_moved_on(each.second.status, version);
  };
  if (std::ranges::any_of(sightings_, outdates)) return urls;
  for (auto& [url, seen] : sightings_) {
    const bool is_behind =
        !seen.status.is_null() && !seen.news->is_linked && lacks(seen.status, version);
    if (!is_behind || seen.tried != version.id()) seen.tries = 0;
    if (!is_behind || (seen.tries > 0 && Clock::now() < seen.next_try)) continue;
    seen.tried = version.id();
    seen.next_try =
        after(std::min(kLongestPause, std::ldexp(interval(), std::min(++seen.tries, 20))));
    urls.push_back(url);
  }
  return urls;
}

}  // namespace weightsync::trainer_side
