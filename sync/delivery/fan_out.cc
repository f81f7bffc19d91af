#include "sync/delivery/fan_out.h"

#include "sync/base/in_parallel.h"

namespace weightsync {
namespace {

constexpr double kLongestLinking = 10;  // seconds
constexpr size_t kMostServingPeersToTry = 3;
constexpr int kMostDoublings = 10;

bool can_be_in_chain(const EngineLink& link, const FanOutPolicy& policy) {
  return link.transport.fans_out && link.engine.has_url && !link.swaps_in_place &&
         policy.admits(link.full_bytes, link.localities);
}

std::string why_not_in_chain(const EngineLink& link) {
  if (link.swaps_in_place) return "an engine that swaps in place";
  return link.engine.has_url ? cat("the transport ", link.transport.name) : "an engine with no URL";
}

// Engines get the same deltas only if they have the same base.
std::vector<Replica> replicas_of(const std::vector<EngineLink*>& links) {
  std::vector<const Digests*> bases;
  std::vector<Replica> replicas;
  for (const EngineLink* link : links) {
    bases.push_back(link->delta_base.valid() ? &link->delta_base.get() : nullptr);
    const auto base = std::ranges::find(bases, bases.back()) - bases.begin();
    replicas.push_back({cat(link->plan_hash, link->transport.name, base), link->engine.host,
                        link->engine.name, link->localities});
  }
  return replicas;
}

// Two engines to link. With no `upstream`, a serving peer is to send the version.
struct Hop {
  EngineLink* upstream = nullptr;
  EngineLink* downstream = nullptr;

  bool is_linked() const {
    return upstream != nullptr && upstream->peers.downstream == downstream->session.key &&
           downstream->peers.upstream == upstream->session.key;
  }
};

void link_peers(const EngineHandle& upstream, const EngineLink& downstream, DialPeerRequest request,
                Deadline deadline) {
  const EngineHandle& engine = downstream.engine;
  request.slots_hash = downstream.planned.hash;
  request.transport = downstream.transport.name;
  request.host = engine.host;
  request.localities = downstream.localities;
  request.opened = ask(engine.control, calls::kOpenPeer, downstream.session, deadline);
  ask(upstream.control, calls::kDialPeer, request, deadline);
  ask(engine.control, calls::kAttachPeer, downstream.session, deadline);
}

// Returns the name of the peer that was linked.
std::string link_hop(const Hop& hop, const ServingPeers& serving, double timeout) {
  const auto deadline = [&] { return after(std::min(timeout / 4, kLongestLinking)); };
  if (hop.upstream != nullptr) {
    const EngineLink& upstream = *hop.upstream;
    link_peers(upstream.engine, *hop.downstream, {.session = upstream.session}, deadline());
    return upstream.engine.name;
  }
  // A peer on the same host comes first, and otherwise a different one for each engine.
  std::vector<EngineHandle> peers = serving.engines;
  const EngineHandle& own = hop.downstream->engine;
  std::ranges::sort(peers, {}, [&](const EngineHandle& peer) {
    return std::pair(peer.host != own.host, std::hash<std::string>()(peer.name + own.name));
  });
  for (size_t i = 0;; ++i) {
    try {
      link_peers(peers[i], *hop.downstream, {.served = serving.version, .stall_timeout = timeout},
                 deadline());
      return peers[i].name;
    } catch (const Error&) {
      if (i + 1 == std::min(peers.size(), kMostServingPeersToTry)) throw;
    }
  }
}

// Collective. Returns for each hop the name of the linked peer, or else the cause of the failure.
std::vector<std::pair<bool, std::string>> link_hops(Group& group, const std::vector<Hop>& hops,
                                                    const ServingPeers& serving, double timeout) {
  if (hops.empty()) return {};
  return group.broadcast_result([&]() -> Json {
    if (!hops[0].downstream->engine.control) return nullptr;
    std::vector<std::pair<bool, std::string>> results(hops.size());
    const auto failures = in_parallel(
        hops.size(), [&](size_t i) { results[i] = {true, link_hop(hops[i], serving, timeout)}; });
    for (size_t i = 0; i < hops.size(); ++i) {
      if (failures[i]) results[i] = {false, error_of(failures[i]).what()};
    }
    return results;
  });
}

// A link that keeps failing is tried ever more rarely, as each try may cost a timeout.
void note_failure(PeerState& peers, std::string cause) {
  peers.upstream.clear();
  peers.failure = std::move(cause);
  peers.versions_to_skip = (1 << std::min(peers.failures++, kMostDoublings)) - 1;
}

}  // namespace

FanOut::FanOut(Group& group, const std::vector<EngineLink*>& links, const FanOutPolicy& policy,
               const ServingPeers& serving, double timeout) {
  std::vector<EngineLink*> members;
  for (EngineLink* link : links) {
    if (can_be_in_chain(*link, policy)) {
      members.push_back(link);
    } else if (policy.setting == true && links.size() > 1) {
      places_.push_back(
          {.link = link, .note = "fan_out does not apply to " + why_not_in_chain(*link)});
    }
  }
  const bool has_serving_peers = !serving.engines.empty();
  const auto chains = chains_for(replicas_of(members), policy.sender_hosts.size(),
                                 policy.setting == true || has_serving_peers);
  std::vector<Hop> to_link;
  for (const std::vector<size_t>& chain : chains) {
    for (size_t i = has_serving_peers ? 0 : 1; i < chain.size(); ++i) {
      const Hop hop{i > 0 ? members[chain[i - 1]] : nullptr, members[chain[i]]};
      PeerState& peers = hop.downstream->peers;
      const std::string key = i > 0 ? hop.upstream->session.key : "";
      if (peers.last_tried != key) peers = {.downstream = peers.downstream, .last_tried = key};
      if (!hop.is_linked() && peers.versions_to_skip-- <= 0) to_link.push_back(hop);
    }
  }

  std::map<const EngineLink*, std::string> served_by;
  const auto results = link_hops(group, to_link, serving, timeout);
  for (size_t i = 0; i < to_link.size(); ++i) {
    const auto [upstream, downstream] = to_link[i];
    const auto& [is_linked, text] = results.at(i);
    if (upstream != nullptr) upstream->peers.downstream = downstream->session.key;
    if (!is_linked) {
      note_failure(downstream->peers, "could not be linked to it: " + text);
    } else if (upstream != nullptr) {
      downstream->peers.upstream = upstream->session.key;
    } else {
      served_by[downstream] = text;
    }
  }

  for (const std::vector<size_t>& chain : chains) {
    for (size_t i = 0; i < chain.size(); ++i) {
      const Hop hop{i > 0 ? members[chain[i - 1]] : nullptr, members[chain[i]]};
      Place place{hop.downstream, {}, served_by[hop.downstream]};
      if (hop.is_linked()) {
        place.source = hop.upstream->engine.name;
        places_.back().route.passes_on = true;
      } else if (i > 0) {
        place.note = cat("the sender serves it, as ", hop.upstream->engine.name, " ",
                         hop.downstream->peers.failure);
      }
      if (!place.source.empty())
        place.route.stall_timeout = stall_timeout_for(i, chain.size(), timeout);
      places_.push_back(std::move(place));
    }
  }
}

const FanOut::Place* FanOut::place_of(const EngineLink& link) const {
  const auto found = std::ranges::find(places_, &link, &Place::link);
  return found == places_.end() ? nullptr : &*found;
}

PeerRoute FanOut::route_of(const EngineLink& link) const {
  const Place* place = place_of(link);
  return place != nullptr ? place->route : PeerRoute();
}

void FanOut::conclude(Group& group, const std::function<Outcome(const EngineLink&)>& outcome_of) {
  std::vector<int64_t> sums;
  for (const Place& place : places_) {
    if (!place.route.has_upstream()) continue;
    const auto [declined_bytes, served_workers] = outcome_of(*place.link);
    sums.insert(sums.end(), {declined_bytes, served_workers});
  }
  if (sums.empty()) return;
  group.sum(sums);
  const EngineLink* before = nullptr;
  for (auto sum = sums.begin(); Place& place : places_) {
    const EngineLink* upstream = std::exchange(before, place.link);
    if (!place.route.has_upstream()) continue;
    place.outcome = {sum[0], sum[1]};
    sum += 2;
    PeerState& peers = place.link->peers;
    if (place.outcome->served_workers > 0) {
      place.note = cat("the sender has served it, as ", place.source, " failed to");
      note_failure(peers, "has failed to pass versions on to it");
    } else {
      peers.failures = 0;
      // The speed decides whether deltas pay, and only the first link of a chain measures it.
      if (upstream != nullptr) place.link->speed = upstream->speed;
    }
  }
}

void FanOut::amend(const EngineLink& link, EngineReport& report) const {
  const Place* place = place_of(link);
  if (place == nullptr) return;
  if (!place->note.empty()) report.notes.push_back(place->note);
  if (!place->route.has_upstream()) return;
  report.bytes_sent -= place->outcome ? place->outcome->declined_bytes : report.bytes_sent;
  if (!place->outcome || place->outcome->served_workers == 0) report.source = place->source;
}

void share_delta_bases(const std::vector<EngineLink*>& links, const FanOutPolicy& policy) {
  for (EngineLink* link : links) {
    if (link->has_committed || !can_be_in_chain(*link, policy)) continue;
    const auto replica = std::ranges::find_if(links, [&](const EngineLink* other) {
      return other->has_committed && other->version_id == link->version_id &&
             other->plan_hash == link->plan_hash;
    });
    if (replica != links.end()) link->delta_base = (*replica)->delta_base;
  }
}

}  // namespace weightsync
