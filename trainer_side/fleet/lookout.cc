#include "trainer_side/fleet/lookout.h"

#include <cmath>

#include "sync/engine_control.h"
#include "sync/in_parallel.h"
#include "sync/log.h"

namespace weightsync::trainer_side {
namespace {

constexpr double kPatience = 2;       // seconds, for a status
constexpr double kLongestPause = 60;  // between two tries to catch an engine up

Json field(const Json& status, const char* pointer) {
  const Json::json_pointer at(pointer);
  return status.contains(at) ? status[at] : Json();
}

// One that has had it may have been rolled back or pushed to on purpose.
bool lacks(const Json& status, const Version& version) {
  const bool has_had_it = field(status, "/newest/incarnation") == version.incarnation &&
                          field(status, "/newest/sequence") >= version.sequence;
  return field(status, "/state") == "broken" ||
         (!has_had_it && field(status, "/digest") != version.digest);
}

}  // namespace

std::vector<std::string> distinct_urls(const std::vector<std::string>& given) {
  std::vector<std::string> urls;
  for (const std::string& text : given) {
    std::string url = Address::parse(text).url();
    if (std::ranges::find(urls, url) == urls.end()) urls.push_back(std::move(url));
  }
  return urls;
}

Engine engine_at(const std::string& url, const Token& token, bool makes_calls) {
  const Address address = Address::parse(url);
  return {address.url(), address.host, makes_calls ? engine_control(address, token) : nullptr,
          true};
}

std::vector<std::string> Lookout::urls() {
  const std::lock_guard lock(listing_);
  try {
    if (options_.list) urls_ = distinct_urls(options_.list());
    complaint_.clear();
  } catch (const std::exception& error) {
    if (std::exchange(complaint_, error.what()) != error.what())
      log::warning("the engines stay as they were, as listing them has failed: ", error.what());
  }
  std::erase_if(urls_, [&](const std::string& url) { return options_.ignored.contains(url); });
  std::ranges::sort(urls_);
  return urls_;
}

void Lookout::look(const Credentials& ours) {
  const std::vector<std::string> listed = urls();
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(sightings_, [&](const auto& each) {
      return !std::ranges::binary_search(listed, each.first);
    });
  }
  in_parallel(listed.size(), [&](size_t i) {
    std::unique_lock lock(mutex_);
    Sighting& sighting = sightings_[listed[i]];
    // After a failure it is found anew, as it may have come back on other ports.
    Control control = std::exchange(sighting.control, nullptr);
    sighting.status = nullptr;
    lock.unlock();
    if (!control) control = engine_control(Address::parse(listed[i]), options_.token);
    const Clock::time_point asked = Clock::now();
    Json status = control("", nullptr, after(std::min(options_.timeout, kPatience)));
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
  for (auto& [url, seen] : sightings_) {
    const bool is_behind = !seen.status.is_null() && !seen.news->is_linked && !seen.is_taken &&
                           lacks(seen.status, version);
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
