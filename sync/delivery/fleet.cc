#include "sync/delivery/fleet.h"

#include "sync/base/in_parallel.h"
#include "sync/base/log.h"

namespace weightsync {
namespace {

// A failed handshake is followed by a backoff of this many times its duration, so that handshakes
// that time out take at most a tenth of the time.
constexpr double kBackoffFactor = 10;

SharedTensors fit(const PlanRequest& request, const std::vector<EngineLink*>& links) {
  std::vector<PlannedEngine*> engines(links.size());
  std::ranges::transform(links, engines.begin(), [](EngineLink* link) { return &link->planned; });
  return request.fit(engines);
}

Error with_version(const Error& cause, const EngineLink& link) {
  return {cause.kind(), cat(cause.what(), ". ", link.serves)};
}

}  // namespace

PlanRequest plan_request_for(const SharedTensors& tensors, Device device) {
  return {tensors->hash,
          [tensors](std::span<PlannedEngine* const> engines) {
            plan_for(*tensors, engines);
            return tensors;
          },
          device, device.name()};
}

Fleet::Fleet(std::vector<EngineHandle> engines, Options options) : options_(std::move(options)) {
  for (EngineHandle& engine : engines) links_.emplace_back().engine = std::move(engine);
}

bool Fleet::is_refusal_harmless() const {
  return std::ranges::all_of(links_, [](const EngineLink& link) {
    return link.absence || link.is_alias || link.is_refusal_harmless;
  });
}

bool Fleet::has_a_loader() const {
  return std::ranges::any_of(
      links_, [](const EngineLink& link) { return link.planned.declared.has_value(); });
}

bool Fleet::sends_by_kernel() const {
  return std::ranges::any_of(links_,
                             [](const EngineLink& link) { return link.transport.sends_by_kernel; });
}

std::vector<std::string> Fleet::urls() const {
  std::vector<std::string> urls;
  for (const EngineLink& link : links_) {
    if (link.engine.has_url) urls.push_back(link.engine.name);
  }
  std::ranges::sort(urls);
  return urls;
}

void Fleet::relist(std::vector<EngineHandle> engines) {
  for (EngineLink& link : links_) {
    const auto is_it = [&](const EngineHandle& engine) { return engine.name == link.engine.name; };
    link.is_listed = !link.engine.has_url || std::erase_if(engines, is_it) > 0;
  }
  for (EngineHandle& engine : engines) links_.emplace_back().engine = std::move(engine);
}

bool Fleet::has_answered(const EngineLink& link) const {
  const std::optional<HealthReport> health =
      options_.health ? options_.health(link.engine.name) : std::nullopt;
  return health && health->asked > link.changed;
}

// A host that has died closes no connection. But an engine that replaces it reports that it has no
// session with us.
bool Fleet::is_lost(const EngineLink& link) const {
  if (link.senders.empty()) return !link.leases.empty();
  const std::optional<HealthReport> health =
      options_.health ? options_.health(link.engine.name) : std::nullopt;
  return !link.senders.connected() ||
         (health && health->asked > link.changed && !health->is_linked);
}

bool Fleet::has_lost_a_link() const {
  return std::ranges::any_of(links_, [&](const EngineLink& link) { return is_lost(link); });
}

bool Fleet::has_recovered_engine() const {
  return std::ranges::any_of(links_, [&](const EngineLink& link) {
    return link.absence && link.absence->kind() == Error::kEngine && has_answered(link) &&
           Clock::now() >= link.backoff_until;
  });
}

std::vector<uint64_t> Fleet::drop_lost_links(Group& group, const std::vector<uint64_t>& pooled) {
  std::vector<int64_t> lost;
  lost.reserve(links_.size());
  for (const EngineLink& link : links_) lost.push_back(!link.is_listed || is_lost(link) ? 1 : 0);
  group.sum(lost);
  // Ranks that lost touch during a delivery may disagree on the leases.
  std::vector<int64_t> at_risk(pooled.size() + 1);
  for (auto is_dropped = lost.begin(); EngineLink& link : links_) {
    if (*is_dropped++ == 0) continue;
    for (const auto& lease : std::exchange(link.leases, {}))
      at_risk[std::ranges::find(pooled, lease->id) - pooled.begin()] = 1;
    link.senders.clear();
    link.changed = Clock::now();
  }
  std::erase_if(links_, [](const EngineLink& link) { return !link.is_listed; });
  group.sum(at_risk);
  std::vector<uint64_t> retired;
  for (size_t i = 0; i < pooled.size(); ++i) {
    if (at_risk[i] > 0) retired.push_back(pooled[i]);
  }
  return retired;
}

size_t Fleet::listed() const {
  return std::ranges::count(links_, false, &EngineLink::is_alias) + options_.others;
}

void Fleet::find_aliases() {
  std::set<std::string> instances;
  for (EngineLink& link : links_) {
    link.is_alias = !link.instance.empty() && !instances.insert(link.instance).second;
    if (link.is_alias) link.senders.clear();
  }
}

std::vector<EngineFailure> Fleet::absences() const {
  std::vector<EngineFailure> absent;
  for (const EngineLink& link : links_) {
    if (link.absence && !link.is_alias) absent.push_back({link.engine.name, *link.absence});
  }
  return absent;
}

void Fleet::require_enough(const std::vector<EngineFailure>& absent) const {
  if (listed() - absent.size() < required()) throw shortfall(absent, listed(), required());
}

std::vector<EngineLink*> Fleet::present() {
  std::vector<EngineLink*> links;
  for (EngineLink& link : links_) {
    if (!link.absence && !link.is_alias) links.push_back(&link);
  }
  return links;
}

// First, each rank calls the engines that it controls, in parallel, until a quorum has answered.
// Then the ranks share each answer or error in turn, so that they all update the link alike.
bool Fleet::fetch_slots(Group& group, const std::vector<EngineLink*>& links,
                        const PlanRequest& request, double timeout) {
  const Deadline deadline = after(timeout);
  std::vector<Json> replies(links.size());
  std::vector<double> offsets(links.size());
  std::vector<QuorumCall> fetches(links.size());
  for (size_t i = 0; i < links.size(); ++i) {
    const EngineLink& link = *links[i];
    fetches[i].call = [&link, &reply = replies[i], &offset = offsets[i], deadline] {
      if (!link.engine.control) return;
      const SlotsAnswer slots = ask(link.engine.control, calls::kSlots, {}, deadline);
      offset = slots.clock - clock_reading();
      reply = slots;
    };
    // This call blocks the caller, so do not wait again for an engine that was silent before.
    if (link.is_silent) fetches[i].grace = 0;
    if (!link.engine.has_url || has_answered(link)) fetches[i].grace = timeout;
    if (Clock::now() < link.backoff_until) fetches[i].grace = 0;
    if (!link.engine.control) fetches[i].grace = timeout;  // the rank that calls it decides
  }
  const size_t linked = listed() - std::min(listed(), links.size());
  const auto failures = await_quorum(fetches, required() - std::min(required(), linked));

  for (size_t i = 0; i < links.size(); ++i) {
    EngineLink& link = *links[i];
    const std::optional<Error> failure = failure_of([&] {
      SlotsAnswer reply = group.broadcast_result([&] {
        if (link.absence && is_silence(failures[i])) throw Error(*link.absence);
        if (failures[i]) std::rethrow_exception(failures[i]);
        return std::move(replies[i]);
      });
      link.planned = engine_in(reply, link.engine.name);
      if (reply.localities.size() != link.planned.layout.size())
        throw Error("its answer to slots is malformed");
      link.localities = std::move(reply.localities);
      link.serves = reply.serves;
      link.version_id = reply.version_id;
      link.holder = reply.holder;
      const bool is_known = reply.instance == link.instance;
      link.instance = reply.instance;
      link.clock_offset = is_known ? std::max(link.clock_offset, offsets[i]) : offsets[i];
    });
    link.absence = failure ? std::optional(restated(*failure, "", Error::kEngine)) : std::nullopt;
    link.fetched_for = failure ? "" : request.key;
    link.is_silent = is_silence(failures[i]) || (failure && Clock::now() >= deadline);
    if (failure) link.changed = Clock::now();
    if (!failure && link.mismatch && link.mismatch->first == request.key + link.planned.hash)
      link.absence = with_version(link.mismatch->second, link);
  }
  find_aliases();
  return std::ranges::any_of(
      links, [](const EngineLink* link) { return !link->absence && !link->is_alias; });
}

// Adds the engines to the plan one at a time, and marks those that do not fit as absent. Connected
// engines go first, so that they keep their sessions.
void Fleet::plan_one_by_one(const PlanRequest& request) {
  std::vector<EngineLink*> candidates = present();
  std::ranges::partition(candidates, [](const EngineLink* link) { return !link->senders.empty(); });
  std::vector<EngineLink*> fitting;
  for (EngineLink* link : candidates) {
    fitting.push_back(link);
    const std::optional<Error> failure = failure_of([&] { fit(request, fitting); });
    if (!failure) continue;
    fitting.pop_back();
    link->absence = with_version(*failure, *link);
    link->senders.clear();
    if (failure_of([&] { fit(request, {link}); }))
      link->mismatch.emplace(request.key + link->planned.hash, *failure);
  }
  tensors_ = fit(request, fitting);
}

void Fleet::plan(const PlanRequest& request) {
  const std::vector<EngineLink*> links = present();
  std::vector<std::pair<NameMatch, Manifest>> before(links.size());
  for (size_t i = 0; i < links.size(); ++i) {
    if (!links[i]->senders.empty())
      before[i] = {links[i]->planned.match, links[i]->planned.tensors};
  }
  planned_for_.clear();
  const bool can_spare_one = links.size() + options_.others > required();
  try {
    tensors_ = fit(request, links);
  } catch (const Error& error) {
    const auto* unfit = dynamic_cast<const EngineMismatch*>(&error);
    if (links.empty()) throw;
    if (can_spare_one) {
      plan_one_by_one(request);
    } else {
      // The first engine determines the tensors, so an error that names no engine is its error.
      EngineLink& link = *links[unfit != nullptr ? unfit->engine : 0];
      link.absence = with_version(error, link);
    }
  }
  for (size_t i = 0; i < links.size(); ++i) {
    const PlannedEngine& now = links[i]->planned;
    if (now.match != before[i].first || now.tensors != before[i].second) links[i]->senders.clear();
  }
  require_enough(absences());
  planned_for_ = request.key;
}

void Fleet::handshake_with(Group& group, EngineLink& link, const PlanRequest& request,
                           Deadline deadline) {
  rank_localities_ = group.gather(options_.locality);
  const Pairs pairs{rank_localities_, link.localities};
  std::vector<Transport> transports =
      transports_from(request.device, options_.transport, pairs.are_mixed());
  if (!options_.on_one_host && transports.size() > 1)
    std::erase_if(transports, [](const Transport& each) { return !each.crosses_hosts; });
  if (options_.delta == true && transports.size() > 1)
    std::erase_if(transports, [](const Transport& each) { return !each.carries_deltas(); });
  if (options_.fan_out == true && transports.size() > 1 && pairs.near_count() == 0)
    std::erase_if(transports, [](const Transport& each) { return !each.fans_out; });
  const bool has_rdma_failed = group.any(link.has_rdma_failed);
  if (transports.size() > 1) {
    std::erase_if(transports, [&](const Transport& each) {
      return each.uses_rdma() && (has_rdma_failed || pairs.near_count() == pairs.count() ||
                                  !group.any(each.has_rdma_card()));
    });
  }
  Credentials credentials = options_.credentials.translated(link.clock_offset);
  credentials.watches &= link.engine.has_url;
  static_cast<SenderSession&>(link) = handshake(group, link.engine, link.planned, credentials,
                                                transports, pairs, request.device, deadline);
  if (has_rdma_failed && !link.transport.uses_rdma())
    link.notes.emplace_back("rdma was passed over, as it has failed in an earlier version");
  link.connected_from = request.devices_hash;
  link.densest_delta = 0;
  if (link.engine.control)
    log::debug("connected to ", link.engine.name, " over ", link.transport.name);
}

void Fleet::yield_to_newer_trainer(const std::vector<EngineLink*>& connected) {
  const auto taken =
      std::ranges::find_if(links_, [](const EngineLink& link) { return !link.fenced_on.empty(); });
  for (EngineLink* link : connected) {
    if (taken == links_.end() || link->holder == options_.credentials.incarnation) continue;
    link->senders.clear();
    link->absence = Error(Error::kFenced, cat("a newer trainer has taken ", taken->engine.name,
                                              " over, so this trainer takes no further engine"));
  }
  require_enough(absences());
}

void Fleet::act_for(const Credentials& credentials) {
  const bool is_another = credentials.incarnation != options_.credentials.incarnation;
  for (EngineLink& link : links_) {
    if (is_another || !credentials.is_trainer() || !options_.credentials.is_trainer())
      link.senders.clear();
    if (is_another) link.fenced_on.clear();
  }
  options_.credentials = credentials;
}

// The steps:
//   1. Find the stale links: absent, disconnected, or made for another model or other devices.
//   2. Fetch their slots, and plan again if any has answered or the request has changed.
//   3. Shake hands with each present engine that is not connected, one after the other.
// Each step throws as soon as too few engines remain.
void Fleet::connect(Group& group, const PlanRequest& request, double timeout) {
  std::vector<EngineLink*> stale;
  find_aliases();
  for (EngineLink& link : links_) {
    if (link.is_alias) continue;
    if (!link.absence && !link.senders.empty() && link.fetched_for == request.key &&
        link.connected_from == request.devices_hash) {
      continue;
    }
    link.senders.clear();  // the session was opened for the old plan
    stale.push_back(&link);
  }
  for (EngineLink& link :
       links_) {  // an engine that has restarted is a new instance under each URL
    if (link.is_alias && !stale.empty()) stale.push_back(&link);
  }
  if (!stale.empty() && fetch_slots(group, stale, request, timeout)) planned_for_.clear();
  // A publisher's start time is when its engines first answered. On their clocks it is then later
  // than every publisher that was made before it, however slow the answers were.
  if (options_.credentials.started == kNeverStarted && options_.credentials.is_trainer())
    options_.credentials.started = clock_reading();
  require_enough(absences());
  if (request.key != planned_for_) plan(request);
  devices_hash_ = request.devices_hash;
  Deadline spare_deadline = Deadline::max();  // shared by all engines beyond the required number
  std::vector<EngineLink*> connected;
  for (EngineLink* link : present()) {
    if (!link->senders.empty()) continue;
    const auto linked =
        std::ranges::count_if(links_, [](const EngineLink& each) { return !each.senders.empty(); });
    if (linked + options_.others >= required())
      spare_deadline = std::min(spare_deadline, after(timeout));
    const Deadline deadline = std::min(spare_deadline, after(timeout));
    const Clock::time_point start = Clock::now();
    const auto failure = failure_of([&] { handshake_with(group, *link, request, deadline); });
    link->changed = Clock::now();
    if (!failure) {
      connected.push_back(link);
      if (link->fenced_on == link->instance) link->fenced_on.clear();  // the newer one has closed
      continue;
    }
    if (std::string_view(failure->what()).ends_with(kTakenOver)) link->fenced_on = link->instance;
    link->absence = restated(*failure, "", Error::kEngine);
    if (seconds_since(start) > 1)
      link->backoff_until = after(kBackoffFactor * seconds_since(start));
    require_enough(absences());
  }
  yield_to_newer_trainer(connected);
  if (!connected.empty()) share_delta_bases(present(), fan_out_policy());
}

FanOutPolicy Fleet::fan_out_policy() const {
  return {options_.fan_out, {rank_localities_.begin(), rank_localities_.end()}};
}

bool Fleet::is_planned_for(const PlanRequest& request) const {
  return request.key == planned_for_ && request.devices_hash == devices_hash_ &&
         std::ranges::none_of(links_, [](const EngineLink& link) {
           return !link.absence && !link.is_alias && link.senders.empty();
         });
}

SharedTensors Fleet::tensors(const PlanRequest& request) const {
  if (request.key == planned_for_) return tensors_;
  std::list<PlannedEngine> copies;
  std::vector<PlannedEngine*> engines;
  for (const EngineLink& link : links_) {
    if (!link.planned.layout.empty() && !link.is_alias)
      engines.push_back(&copies.emplace_back(link.planned));
  }
  try {
    return request.fit(engines);
  } catch (const Error&) {
    return request.fit({});  // `connect` reports it, and a save goes on
  }
}

Placement Fleet::placement() const {
  Placement found = Placement::kAnywhere;
  for (const EngineLink& link : links_) {
    const Placement wanted = link.transport.placement;
    if (wanted > Placement::kMappable) return wanted;
    found = std::max(found, wanted);
  }
  return found;
}

Colocation Fleet::colocation() const {
  const std::set<Locality> hosts(rank_localities_.begin(), rank_localities_.end());
  if (hosts.size() < 2) return {};
  Colocation found{rank_localities_};
  for (const EngineLink& link : links_) {
    for (const Locality host : link.localities) {
      if (hosts.contains(host)) found.shared.insert(host);
    }
  }
  return found.shared.empty() ? Colocation() : found;
}

double Fleet::densest_delta() const {
  double densest = 0;
  for (const EngineLink& link : links_) {
    if (!link.absence) densest = std::max(densest, link.densest_delta.load());
  }
  return densest;
}

void Fleet::require_equal_tied(const HeldVersion& held) const {
  std::vector<EngineFailure> absent = absences();
  for (const EngineLink& link : links_) {
    if (link.absence || link.is_alias) continue;
    const auto failure =
        failure_of([&] { link.planned.match.require_equal_tied(held.manifest(), held.digests()); });
    if (failure) absent.insert(absent.begin(), {link.engine.name, *failure});
  }
  require_enough(absent);
}

UpdateTransaction::Participants Fleet::participants() {
  return {present(),       absences(), listed(), required(), options_.delta, options_.before_commit,
          fan_out_policy()};
}

// Errors are ignored: an engine that misses the call only keeps its memory or our claim.
void Fleet::notify_engines(const std::function<void(const Control&)>& call) {
  std::vector<const EngineLink*> links;
  for (const EngineLink& link : links_) {
    if (link.engine.control && (!link.is_silent || has_answered(link))) links.push_back(&link);
  }
  in_parallel(links.size(), [&](size_t i) { call(links[i]->engine.control); });
}

void Fleet::release(Deadline deadline) {
  for (EngineLink& link : links_) {
    if (link.planned.declared) link.delta_base = {};  // a loader frees its delta base too
  }
  notify_engines([&](const Control& engine) { ask(engine, calls::kRelease, {}, deadline); });
}

void Fleet::leave() {
  if (!options_.credentials.is_trainer()) return;
  notify_engines([&](const Control& engine) {
    ask(engine, calls::kLeave, options_.credentials, after(kReplySeconds));
  });
}

void Fleet::disconnect() {
  for (EngineLink& link : links_) {
    link.senders.clear();
    link.leases.clear();
  }
}

}  // namespace weightsync
