#include "sync/delivery/chains.h"

#include <algorithm>
#include <map>
#include <span>

namespace weightsync {
namespace {

constexpr double kLeastGain = 1.5;
constexpr int kMostDoublings = 10;

// Returns the most copies of a version that cross any host's link, if the sender serves all of
// `members`. All links are taken to be equally fast.
double busiest_link(const std::vector<Replica>& replicas, std::span<const size_t> members,
                    size_t sender_hosts) {
  double most = static_cast<double>(members.size()) / static_cast<double>(sender_hosts);
  std::map<Locality, double> copies;
  for (const size_t member : members) {
    const std::vector<Locality>& hosts = replicas[member].worker_hosts;
    for (const Locality host : hosts)
      most = std::max(most, copies[host] += 1 / static_cast<double>(hosts.size()));
  }
  return most;
}

}  // namespace

bool PeerLinkState::should_try(const std::string& session) {
  if (last_tried != session) *this = {.downstream = downstream, .last_tried = session};
  return versions_to_skip-- <= 0;
}

void PeerLinkState::note_failure(std::string cause) {
  upstream.clear();
  failure = std::move(cause);
  versions_to_skip = (1 << std::min(failures++, kMostDoublings)) - 1;
}

bool FanOutPolicy::admits(int64_t bytes, const std::vector<Locality>& hosts) const {
  const auto is_senders = [&](Locality host) { return sender_hosts.contains(host); };
  return setting.value_or(bytes >= kLeastBytesToFanOut && std::ranges::none_of(hosts, is_senders));
}

std::vector<std::vector<size_t>> chains_for(const std::vector<Replica>& replicas,
                                            size_t sender_hosts, bool always) {
  std::map<std::string_view, std::vector<size_t>> by_payload;
  for (size_t i = 0; i < replicas.size(); ++i) by_payload[replicas[i].payload_key].push_back(i);
  std::vector<std::vector<size_t>> chains;
  for (auto& [payload_key, members] : by_payload) {
    std::ranges::sort(members, {},
                      [&](size_t i) { return std::tie(replicas[i].host, replicas[i].name); });
    const double chained = busiest_link(replicas, std::span(members).first(1), sender_hosts);
    if (always || busiest_link(replicas, members, sender_hosts) >= kLeastGain * chained) {
      chains.push_back(std::move(members));
      continue;
    }
    for (const size_t member : members) chains.push_back({member});
  }
  return chains;
}

// The longest wait leaves over half of the timeout for the sender's first bytes.
double stall_timeout_for(size_t position, size_t length, double timeout) {
  return timeout * (0.1 + 0.3 * static_cast<double>(position) / static_cast<double>(length));
}

}  // namespace weightsync
