#include "trainer_side/fleet.h"

#include <future>

namespace weightsync {
namespace {

// The engine gives up a little before we do, so that its reason arrives.
double engine_timeout(Deadline deadline) {
  const double left = seconds_until(deadline);
  return left - std::min(left / 10, 1.0);
}

Json version_body(const Version& version, const std::string& session, Deadline deadline) {
  return {{"session", session},       {"incarnation", version.incarnation},
          {"step", version.step},     {"sequence", version.sequence},
          {"digest", version.digest}, {"timeout", engine_timeout(deadline)}};
}

Error from_engine(const Engine& engine, const std::exception& cause) {
  return Error::from(cause, engine.name + ": ", Error::kEngine);
}

// Collective.
void for_engine(const Engine& engine, const std::function<void()>& step) {
  if (const auto failure = failure_of(step)) throw from_engine(engine, *failure);
}

// Collective.
Json call(Group& group, const Engine& engine, const std::string& name, const Json& body,
          Deadline deadline) {
  return group.ask([&] { return engine.control ? engine.control(name, body, deadline) : Json(); });
}

int64_t payload_of(const PlannedEngine& planned) {
  const std::vector<size_t> leaders = planned.plan.leaders();
  int64_t bytes = 0;
  for (size_t slot = 0; slot < leaders.size(); ++slot)
    bytes += leaders[slot] == slot ? planned.slots[slot].bytes() : 0;
  return bytes;
}

}  // namespace

Fleet::Fleet(std::vector<Engine> engines, std::vector<Transport> transports,
             Credentials credentials)
    : transports_(std::move(transports)), credentials_(std::move(credentials)) {
  for (Engine& engine : engines) links_.push_back({std::move(engine)});
}

bool Fleet::has_lost_a_link() const {
  return std::ranges::any_of(
      links_, [](const Link& link) { return !link.sender || !link.sender->connected(); });
}

void Fleet::drop_lost_links(Group& group, Snapshots& snapshots) {
  std::vector<int64_t> lost;
  lost.reserve(links_.size());
  for (const Link& link : links_) lost.push_back(link.sender && link.sender->connected() ? 0 : 1);
  group.sum(lost);
  // Ranks that lost touch during a delivery may disagree on the leases.
  const std::vector<uint64_t> pooled = snapshots.ids();
  std::vector<int64_t> at_risk(pooled.size() + 1);
  for (size_t i = 0; i < links_.size(); ++i) {
    if (lost[i] == 0) continue;
    for (const auto& lease : std::exchange(links_[i].leases, {}))
      at_risk[std::ranges::find(pooled, lease->id) - pooled.begin()] = 1;
    links_[i].sender.reset();
  }
  group.sum(at_risk);
  for (size_t i = 0; i < pooled.size(); ++i) {
    if (at_risk[i] > 0) snapshots.retire(pooled[i]);
  }
}

void Fleet::connect(Group& group, const Manifest& trainer, std::optional<DType> dtype,
                    Deadline deadline, const std::function<void()>& check_interrupt) {
  const std::string hash = manifest_hash(trainer);
  bool replanned = false;
  for (Link& link : links_) {
    if (link.sender && link.planned_for == hash) continue;
    replanned = true;
    link.sender.reset();  // the session was opened for the old plan
    for_engine(link.engine, [&] {
      const Json reply = group.ask([&]() -> Json {
        if (!link.engine.control) return nullptr;
        const Json slots = check_interrupt
                               ? await_slots(link.engine.control, deadline, check_interrupt)
                               : link.engine.control("slots", nullptr, deadline);
        return {{"slots", slots.at("slots").get<Manifest>()},
                {"serves", slots.at("serves").get<std::string>()}};
      });
      const Manifest slots = reply["slots"];
      try {
        link.planned = {link.engine.name, slots, make_plan(trainer, slots)};
      } catch (const Error& error) {
        throw Error(error.kind(), cat(error.what(), ". ", reply["serves"].get<std::string>()));
      }
      link.planned_for = hash;
    });
  }
  // All is checked first, because a handshake takes the engine from the trainer that has it.
  if (replanned) choose_encodings(trainer, plans(), dtype);
  for (Link& link : links_) {
    if (!link.sender) for_engine(link.engine, [&] { shake_hands(group, link, deadline); });
  }
}

void Fleet::shake_hands(Group& group, Link& link, Deadline deadline) const {
  std::string refusals;
  for (const Transport& transport : transports_) {
    const Json opened = call(group, link.engine, "open",
                             {{"protocol", kProtocolVersion},
                              {"slots_hash", manifest_hash(link.planned.slots)},
                              {"incarnation", credentials_.incarnation},
                              {"push", credentials_.is_push},
                              {"force", credentials_.force},
                              {"senders", group.size()},
                              {"leaders", link.planned.plan.leaders()},
                              {"transport", transport.name}},
                             deadline);
    std::unique_ptr<Sender> sender;
    const auto refusal = failure_of([&] {
      group.agree([&] {
        sender =
            transport.dial(link.engine.host, opened.at("address"), opened.at("session"), deadline);
      });
    });
    if (refusal) {
      refusals += cat(refusals.empty() ? "" : "; ", transport.name, ": ", refusal->what());
      continue;
    }
    call(group, link.engine, "attach",
         {{"session", opened["session"]}, {"timeout", engine_timeout(deadline)}}, deadline);
    link.session = opened["session"];
    link.transport = transport;
    link.sender = std::move(sender);
    return;
  }
  throw Error(cat("no transport reaches it (", refusals, ")"));
}

std::vector<PlannedEngine> Fleet::plans() const {
  std::vector<PlannedEngine> plans;
  plans.reserve(links_.size());
  for (const Link& link : links_) plans.push_back(link.planned);
  return plans;
}

Manifest Fleet::encodings(const Manifest& trainer, std::optional<DType> dtype) const {
  const std::string hash = manifest_hash(trainer);
  std::vector<PlannedEngine> engines = plans();
  try {
    for (size_t i = 0; i < links_.size(); ++i) {
      if (links_[i].planned_for != hash) engines[i].plan = make_plan(trainer, engines[i].slots);
    }
    return choose_encodings(trainer, engines, dtype);
  } catch (const Error&) {
    return choose_encodings(trainer, {}, dtype);  // `connect` reports it, and a save goes on
  }
}

bool Fleet::shares_snapshots() const {
  return std::ranges::any_of(links_,
                             [](const Link& link) { return link.transport.shares_snapshot; });
}

void Fleet::require_equal_twins(const Captured& captured) const {
  for (const Link& link : links_) {
    for (const auto& [sent, twin] : link.planned.plan.must_equal) {
      if (captured.digests[sent] == captured.digests[twin]) continue;
      throw Error(
          Error::kMismatch,
          cat(link.engine.name, ": the engine ties ", captured.manifest[sent].name(), " to ",
              captured.manifest[twin].name(), ", but their values differ in the trainer. ",
              "Load the engine's model untied (tie_word_embeddings=False)"));
    }
  }
}

void Fleet::start(const Captured& captured, const Version& version,
                  const std::vector<uint64_t>& pooled, Deadline deadline) {
  for (Link& link : links_) {
    Shipment shipment{version.sequence, captured.snapshot, {}, pooled};
    const std::vector<size_t> leaders = link.planned.plan.leaders();
    for (size_t slot = 0; slot < leaders.size(); ++slot) {
      const auto [offset, size, at] = captured.pieces[link.planned.plan.sources[slot]];
      if (leaders[slot] == slot && size > 0) shipment.chunks.push_back({slot, offset, size, at});
    }
    if (link.transport.shares_snapshot) link.leases.push_back(captured.snapshot);
    try {
      link.sender->start(std::move(shipment), deadline);
    } catch (const Error&) {
      link.sender->abort();  // the engine's answer to `stage` will say more
    }
  }
}

std::optional<Error> Fleet::on_each_link(const std::function<void(Link&, size_t)>& call) {
  std::vector<std::future<void>> calls;
  calls.reserve(links_.size());
  for (size_t i = 0; i < links_.size(); ++i) {
    calls.push_back(std::async(i == 0 ? std::launch::deferred : std::launch::async,
                               [&, i] { call(links_[i], i); }));
  }
  std::optional<Error> failure;
  for (size_t i = 0; i < links_.size(); ++i) {
    try {
      calls[i].get();
    } catch (const std::exception& error) {
      if (!failure) failure = from_engine(links_[i].engine, error);
    }
  }
  return failure;
}

void Fleet::stage(Group& crew, const Captured& captured, const Version& version,
                  Deadline deadline) {
  std::vector<uint8_t> staged(links_.size());
  const auto stage_one = [&](Link& link, size_t i) {
    // A failed send is not reported: the engine's answer says whether all arrived, and why not.
    const auto sending = std::async(std::launch::async, [&] { link.sender->finish(deadline); });
    if (!link.engine.control) return;
    Json body = version_body(version, link.session, deadline);
    Json& digests = body["digests"];
    for (const size_t source : link.planned.plan.sources)
      digests.push_back(captured.digests[source]);
    try {
      link.engine.control("stage", body, deadline);
      staged[i] = 1;
    } catch (...) {
      link.sender->abort();
      throw;
    }
  };
  try {
    crew.agree([&] {
      if (auto failure = on_each_link(stage_one)) throw Error(*failure);
    });
  } catch (const Error&) {
    // If an engine misses this, the next version replaces what it has staged.
    on_each_link([&](Link& link, size_t i) {
      const Deadline soon = after(1);
      if (staged[i] != 0)
        link.engine.control("abort", version_body(version, link.session, soon), soon);
    });
    throw;
  }
}

std::vector<EngineReport> Fleet::finish(Group& crew, const Captured& captured,
                                        const Version& version, Deadline deadline) {
  // For each engine: its pause in nanoseconds, and whether it serves the snapshot itself.
  std::vector<int64_t> outcomes(2 * links_.size());
  try {
    stage(crew, captured, version, deadline);
    crew.agree([&] {
      const auto failure = on_each_link([&](Link& link, size_t i) {
        if (!link.engine.control) return;
        const Json done =
            link.engine.control("commit", version_body(version, link.session, deadline), deadline);
        outcomes[2 * i] = static_cast<int64_t>(done.at("pause_seconds").get<double>() * 1e9);
        outcomes[2 * i + 1] = done.at("serves_snapshot").get<bool>() ? 1 : 0;
      });
      if (failure) throw Error(*failure);
    });
    crew.sum(outcomes);
  } catch (...) {
    for (Link& link : links_) link.sender.reset();
    throw;
  }
  std::vector<EngineReport> reports;
  for (size_t i = 0; i < links_.size(); ++i) {
    Link& link = links_[i];
    link.leases.clear();
    if (outcomes[2 * i + 1] != 0) link.leases.push_back(captured.snapshot);
    reports.push_back({link.engine.name, std::string(link.transport.name), payload_of(link.planned),
                       static_cast<double>(outcomes[2 * i]) / 1e9});
  }
  return reports;
}

void Fleet::disconnect() {
  for (Link& link : links_) {
    link.sender.reset();
    link.leases.clear();
  }
}

}  // namespace weightsync
