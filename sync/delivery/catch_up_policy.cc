#include "sync/delivery/catch_up_policy.h"

namespace weightsync {

EngineState EngineState::from(const Json& answer, double asked) {
  const auto text = [&](const char* key) {
    return answer.at(key).is_null() ? "" : answer[key].get<std::string>();
  };
  VersionOrder order = answer.at("order");
  std::set<std::string> fenced;
  if (const Json& holder = answer.at("trainer"); !holder.is_null()) {
    order = later_of(order, {holder.at("incarnation"), holder.at("started")});
    holder.at("replaces").get_to(fenced);
  }
  return {.instance = text("instance"),
          .order = order.translated(asked - answer.at("clock").get<double>()),
          .version_id = text("version_id"),
          .digest = text("digest"),
          .is_broken = answer.at("state") == "broken",
          .gets_our_versions = answer.value("link", "") == "active",
          .fenced = std::move(fenced)};
}

void CatchUpPolicy::note(const std::string& url, const EngineState& state) {
  states_[url] = state;
  // An instance moves back in the order only if its trainer has closed and an older one took over.
  EngineState& latest_seen = latest_seen_[url];
  if (latest_seen.instance == state.instance || !state.order.precedes(latest_seen.order) ||
      state.gets_our_versions) {
    latest_seen.instance = state.instance;
    latest_seen.order = state.order;
  }
  latest_seen.fenced.insert(state.fenced.begin(), state.fenced.end());
  if (state.gets_our_versions) latest_seen.fenced.erase(state.order.trainer);
  if (state.order.overrides > 0) {
    VersionOrder& last = overrides_.try_emplace(state.order.trainer, state.order).first->second;
    last = later_of(last, state.order);
  }
}

void CatchUpPolicy::forget(const std::string& url) {
  states_.erase(url);
  latest_seen_.erase(url);
}

std::vector<std::string> CatchUpPolicy::serving(const Version& version) const {
  std::vector<std::string> urls;
  for (const auto& [url, state] : states_) {
    if (!state.is_broken && state.version_id == version.id()) urls.push_back(url);
  }
  return urls;
}

bool CatchUpPolicy::is_replaced(const VersionOrder& order) const {
  const auto last = overrides_.find(order.trainer);
  return (last != overrides_.end() && order.precedes(last->second)) ||
         std::ranges::any_of(latest_seen_, [&](const auto& each) {
           return order.precedes(each.second.order) || each.second.fenced.contains(order.trainer);
         });
}

std::vector<std::string> CatchUpPolicy::behind(const OfferedVersion& offered, bool lease_lapsed) {
  const Version& version = offered.version;
  const std::string id = version.id();
  if (std::exchange(offered_, id) != id) {
    was_served_ = offered.was_committed;
    is_in_doubt_ = false;
  }
  // If every engine that served the version vanished while our lease had lapsed, the version may
  // have been rolled back first.
  const bool is_served =
      std::ranges::any_of(states_, [&](const auto& each) { return each.second.version_id == id; });
  is_in_doubt_ = !is_served && (is_in_doubt_ || (was_served_ && lease_lapsed));
  was_served_ = is_served;

  std::vector<std::string> urls;
  if (is_in_doubt_ || is_replaced(offered.order)) return urls;
  for (const auto& [url, state] : states_) {
    const bool lacks_it =
        state.is_broken || (state.version_id != id && state.digest != version.digest);
    if (lacks_it && !state.gets_our_versions) urls.push_back(url);
  }
  return urls;
}

}  // namespace weightsync
