#include "sync/delivery/fan_out.h"

#include "sync/base/in_parallel.h"

namespace weightsync {
namespace {

constexpr double kLongestLinking = 10;  // seconds
constexpr size_t kMostServingPeersToTry = 3;

// Returns what keeps the engine out of any chain, or nothing. An engine that swaps in place has no
// staging buffer that could be exposed to a peer's reads.
std::string obstacle_of(const EngineLink& link) {
  if (!link.transport.fans_out) return cat("the transport ", link.transport.name);
  if (link.swaps_in_place && link.transport.uses_rdma())
    return cat("an engine that swaps in place, over ", link.transport.name);
  return link.engine.has_url ? "" : "an engine with no URL";
}

bool can_be_in_chain(const EngineLink& link, const FanOutPolicy& policy) {
  return obstacle_of(link).empty() && policy.admits(link.full_bytes, link.localities);
}

// Engines get the same deltas only if they have the same base, and all or none swap in place.
std::vector<Replica> replicas_of(const std::vector<EngineLink*>& links) {
  std::vector<const Digests*> bases;
  std::vector<Replica> replicas;
  for (const EngineLink* link : links) {
    bases.push_back(link->delta_base.valid() ? &link->delta_base.get() : nullptr);
    const auto base = std::ranges::find(bases, bases.back()) - bases.begin();
    replicas.push_back({cat(link->plan_hash, link->transport.name, link->swaps_in_place, base),
                        link->engine.host, link->engine.name, link->localities});
  }
  return replicas;
}

// An engine, and the one before it in its chain. With no `upstream`, it is the first.
struct Hop {
  EngineLink* upstream = nullptr;
  EngineLink* downstream = nullptr;
  size_t position = 0;
  size_t chain_length = 0;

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

// Returns the hops of all chains, in order.
std::vector<Hop> hops_among(const std::vector<EngineLink*>& members, const FanOutPolicy& policy,
                            bool has_serving_peers) {
  std::vector<Hop> hops;
  for (const std::vector<size_t>& chain :
       chains_for(replicas_of(members), policy.sender_hosts.size(),
                  policy.setting == true || has_serving_peers)) {
    for (size_t i = 0; i < chain.size(); ++i)
      hops.push_back({i > 0 ? members[chain[i - 1]] : nullptr, members[chain[i]], i, chain.size()});
  }
  return hops;
}

struct LinkResult {
  std::string source;  // empty if it has failed
  std::string failure;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LinkResult, source, failure)

// Collective. Links the hops that need it. Returns the names of the serving peers that were linked.
std::map<const EngineLink*, std::string> link_hops(Group& group, std::vector<Hop> hops,
                                                   const ServingPeers& serving, double timeout) {
  std::erase_if(hops, [&](const Hop& hop) {
    if (hop.upstream == nullptr) return serving.engines.empty();
    return hop.is_linked() || !hop.downstream->peers.should_try(hop.upstream->session.key);
  });
  if (hops.empty()) return {};
  const std::vector<LinkResult> results = group.broadcast_result([&]() -> Json {
    if (!hops[0].downstream->engine.control) return nullptr;
    std::vector<LinkResult> own(hops.size());
    const auto failures = in_parallel(
        hops.size(), [&](size_t i) { own[i].source = link_hop(hops[i], serving, timeout); });
    for (size_t i = 0; i < hops.size(); ++i) {
      if (failures[i]) own[i].failure = error_of(failures[i]).what();
    }
    return own;
  });
  std::map<const EngineLink*, std::string> serving_sources;
  for (size_t i = 0; i < hops.size(); ++i) {
    const Hop& hop = hops[i];
    if (hop.upstream == nullptr) {
      serving_sources[hop.downstream] = results.at(i).source;
      continue;
    }
    hop.upstream->peers.downstream = hop.downstream->session.key;
    hop.downstream->peers.upstream = hop.upstream->session.key;
    if (results.at(i).source.empty())
      hop.downstream->peers.note_failure("could not be linked to it: " + results[i].failure);
  }
  return serving_sources;
}

}  // namespace

FanOut::FanOut(Group& group, const std::vector<EngineLink*>& links, const FanOutPolicy& policy,
               const ServingPeers& serving, double timeout) {
  std::vector<EngineLink*> members;
  for (EngineLink* link : links) {
    if (can_be_in_chain(*link, policy)) {
      members.push_back(link);
    } else if (policy.setting == true && links.size() > 1) {
      engines_.push_back({.link = link, .note = "fan_out does not apply to " + obstacle_of(*link)});
    }
  }
  const std::vector<Hop> hops = hops_among(members, policy, !serving.engines.empty());
  auto serving_sources = link_hops(group, hops, serving, timeout);
  for (const Hop& hop : hops) {
    EngineRoute engine{hop.downstream, {}, serving_sources[hop.downstream]};
    if (hop.is_linked()) {
      engine.source = hop.upstream->engine.name;
      engines_.back().route.passes_on = true;
    } else if (hop.upstream != nullptr) {
      engine.note = cat("it gets the version directly, as ", hop.upstream->engine.name, " ",
                        hop.downstream->peers.failure);
    }
    if (!engine.source.empty())
      engine.route.stall_timeout = stall_timeout_for(hop.position, hop.chain_length, timeout);
    engines_.push_back(std::move(engine));
  }
}

const FanOut::EngineRoute* FanOut::find(const EngineLink& link) const {
  const auto found = std::ranges::find(engines_, &link, &EngineRoute::link);
  return found == engines_.end() ? nullptr : &*found;
}

PeerRoute FanOut::route_of(const EngineLink& link) const {
  const EngineRoute* engine = find(link);
  return engine != nullptr ? engine->route : PeerRoute();
}

void FanOut::record_answers(Group& group,
                            const std::function<OfferAnswers(const EngineLink&)>& answers_of) {
  std::vector<int64_t> sums;
  for (const EngineRoute& engine : engines_) {
    if (!engine.route.has_upstream()) continue;
    const auto [declined_bytes, workers_from_sender] = answers_of(*engine.link);
    sums.insert(sums.end(), {declined_bytes, workers_from_sender});
  }
  if (sums.empty()) return;
  group.sum(sums);
  const EngineLink* before = nullptr;
  for (auto sum = sums.begin(); EngineRoute& engine : engines_) {
    const EngineLink* upstream = std::exchange(before, engine.link);
    if (!engine.route.has_upstream()) continue;
    const OfferAnswers answers{sum[0], sum[1]};
    sum += 2;
    engine.declined_bytes = engine.declined_bytes.value_or(0) + answers.declined_bytes;
    PeerLinkState& peers = engine.link->peers;
    if (answers.workers_from_sender > 0) {
      engine.note = cat("it got the version directly, as ", std::exchange(engine.source, ""),
                        " failed to pass it on");
      peers.note_failure("has failed to pass versions on to it");
    } else {
      peers.failures = 0;
      // The speed decides whether deltas pay, and only the first link of a chain measures it.
      if (upstream != nullptr) engine.link->speed = upstream->speed;
    }
  }
}

void FanOut::narrow_to(const std::map<const EngineLink*, Json>& resends) {
  EngineRoute* before = nullptr;
  for (EngineRoute& engine : engines_) {
    const bool is_pending = resends.contains(engine.link);
    const bool stays = is_pending && !engine.source.empty() && before != nullptr &&
                       before->route.passes_on && resends.contains(before->link) &&
                       resends.at(before->link) == resends.at(engine.link);
    if (before != nullptr) before->route.passes_on = stays;
    if (!stays) engine.route.stall_timeout = 0;
    if (!stays && is_pending) engine.source.clear();
    before = &engine;
  }
}

void FanOut::add_to_report(const EngineLink& link, EngineReport& report) const {
  const EngineRoute* engine = find(link);
  if (engine == nullptr) return;
  if (!engine->note.empty()) report.notes.push_back(engine->note);
  report.bytes_sent -=
      engine->declined_bytes.value_or(engine->source.empty() ? 0 : report.bytes_sent);
  report.source = engine->source;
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
