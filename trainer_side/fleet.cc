#include "trainer_side/fleet.h"

#include "sync/in_parallel.h"
#include "trainer_side/shipping.h"

namespace weightsync::trainer_side {
namespace {

Json version_json(const Version& version) {
  return {{"step", version.step}, {"digest", version.digest}};
}

Error from_engine(const Engine& engine, const std::exception& cause) {
  return restated(cause, engine.name + ": ", Error::kEngine);
}

// Collective.
void for_engine(const Engine& engine, const std::function<void()>& step) {
  if (const auto failure = failure_of(step)) throw from_engine(engine, *failure);
}

}  // namespace

Fleet::Fleet(std::vector<Engine> engines, std::string transport, Credentials credentials,
             bool on_one_host)
    : transport_(std::move(transport)),
      credentials_(std::move(credentials)),
      on_one_host_(on_one_host) {
  for (Engine& engine : engines) links_.emplace_back().engine = std::move(engine);
}

bool Fleet::has_a_loader() const {
  return std::ranges::any_of(links_,
                             [](const Link& link) { return link.planned.declared.has_value(); });
}

bool Fleet::has_lost_a_link() const {
  return std::ranges::any_of(links_, [](const Link& link) { return !link.senders.connected(); });
}

void Fleet::drop_lost_links(Group& group, Snapshots& snapshots) {
  std::vector<int64_t> lost;
  lost.reserve(links_.size());
  for (const Link& link : links_) lost.push_back(link.senders.connected() ? 0 : 1);
  group.sum(lost);
  // Ranks that lost touch during a delivery may disagree on the leases.
  const std::vector<uint64_t> pooled = snapshots.ids();
  std::vector<int64_t> at_risk(pooled.size() + 1);
  for (size_t i = 0; i < links_.size(); ++i) {
    if (lost[i] == 0) continue;
    for (const auto& lease : std::exchange(links_[i].leases, {}))
      at_risk[std::ranges::find(pooled, lease->id) - pooled.begin()] = 1;
    links_[i].senders.clear();
  }
  group.sum(at_risk);
  for (size_t i = 0; i < pooled.size(); ++i) {
    if (at_risk[i] > 0) snapshots.retire(pooled[i]);
  }
}

void Fleet::hear_from(Group& group, Link& link, Deadline deadline,
                      const std::function<void()>& check_interrupt) {
  const Json reply = group.ask([&]() -> Json {
    if (!link.engine.control) return nullptr;
    const Json slots = check_interrupt ? await_slots(link.engine.control, deadline, check_interrupt)
                                       : link.engine.control("slots", nullptr, deadline);
    const Manifest tensors = slots.at("slots");
    layout_from(slots.at("workers"), tensors);
    return {{"slots", tensors},
            {"workers", slots["workers"]},
            {"conversions", conversions_json(conversions_from(slots.at("conversions")))},
            {"has_loader", slots.value("has_loader", false)},
            {"hash", slots.at("hash").get<std::string>()},
            {"serves", slots.at("serves").get<std::string>()}};
  });
  const Manifest tensors = reply["slots"];
  link.planned = {link.engine.name,
                  tensors,
                  {},
                  layout_from(reply["workers"], tensors),
                  reply["hash"],
                  conversions_from(reply["conversions"])};
  if (reply["has_loader"]) link.planned.declared = tensors.size();
  link.serves = reply["serves"];
}

void Fleet::plan(const Model& model, const Encoding& encoding) {
  std::vector<PlannedEngine*> engines;
  std::vector<std::pair<Plan, Manifest>> before;
  for (Link& link : links_) {
    engines.push_back(&link.planned);
    before.emplace_back(link.planned.plan, link.planned.tensors);
  }
  planned_for_.clear();
  try {
    form_ = form_for(model, engines, encoding);
  } catch (const Unfit& unfit) {
    const Link& link = links_[unfit.engine];
    throw from_engine(link.engine, Error(unfit.kind(), cat(unfit.what(), ". ", link.serves)));
  }
  for (size_t i = 0; i < links_.size(); ++i) {
    const PlannedEngine& now = links_[i].planned;
    if (now.plan != before[i].first || now.tensors != before[i].second) links_[i].senders.clear();
  }
}

void Fleet::connect(Group& group, const Roll& roll, const Encoding& encoding, Deadline deadline,
                    const std::function<void()>& check_interrupt) {
  const std::string key = form_key(roll.model);
  for (Link& link : links_) {
    if (!link.senders.empty() && link.heard_for == key && link.connected_from == roll.devices_hash)
      continue;
    link.senders.clear();  // the session was opened for the old plan
    planned_for_.clear();
    for_engine(link.engine, [&] { hear_from(group, link, deadline, check_interrupt); });
    link.heard_for = key;
  }
  // All is checked first, because a handshake takes the engine from the trainer that has it.
  if (key != planned_for_) plan(roll.model, encoding);
  planned_for_ = key;
  for (Link& link : links_) {
    if (!link.senders.empty()) continue;
    for_engine(link.engine, [&] {
      const Device device = roll.model.device;
      std::vector<Transport> transports = transports_from(device, transport_);
      if (!on_one_host_ && transports.size() > 1)
        std::erase_if(transports, [](const Transport& each) {
          return each.name == "shm" || each.name == "cuda_ipc";
        });
      static_cast<Connection&>(link) =
          shake_hands(group, link.engine, link.planned, credentials_, transports, device, deadline);
      link.connected_from = roll.devices_hash;
    });
  }
}

SharedForm Fleet::form(const Model& model, const Encoding& encoding) const {
  if (form_key(model) == planned_for_) return form_;
  std::vector<PlannedEngine> copies(links_.size());
  std::vector<PlannedEngine*> engines(links_.size());
  for (size_t i = 0; i < links_.size(); ++i) engines[i] = &(copies[i] = links_[i].planned);
  try {
    return form_for(model, engines, encoding);
  } catch (const Error&) {
    return own_form(model, encoding);  // `connect` reports it, and a save goes on
  }
}

Placement Fleet::placement() const {
  for (const Link& link : links_) {
    if (link.transport.placement != Placement::kAnywhere) return link.transport.placement;
  }
  return Placement::kAnywhere;
}

void Fleet::require_equal_twins(const Link& link, const Captured& captured) {
  link.planned.plan.require_equal_twins(captured.manifest(), captured.digests());
}

void Fleet::require_equal_twins(const Captured& captured) const {
  for (const Link& link : links_)
    for_engine(link.engine, [&] { require_equal_twins(link, captured); });
}

void Fleet::start(const Delivery& delivery, const std::vector<uint64_t>& pooled) {
  const Captured& captured = *delivery.captured;
  // A send that waits on the GPU for the verdict could block the CUDA calls that the verdict needs.
  const auto would_wait = [](const Link& link) {
    return link.transport.sends_by_kernel && !link.receives_early;
  };
  if (std::ranges::any_of(links_, would_wait)) delivery.version.wait();
  for (Link& link : links_) {
    std::vector<Shipment> shipments;
    shipments.reserve(link.planned.layout.size());
    for (size_t worker = 0; worker < link.planned.layout.size(); ++worker) {
      shipments.push_back({delivery.sequence, captured.snapshot,
                           chunks_for(link.planned, worker, captured.order->pieces), pooled});
    }
    if (link.transport.lends) link.leases.push_back(captured.snapshot);
    link.senders.start(std::move(shipments), delivery.deadline);
  }
}

void Fleet::stream(const Delivery& delivery) {
  std::vector<std::vector<BucketShipping>> shipping(links_.size());
  for (size_t i = 0; i < links_.size(); ++i) {
    for (size_t worker = 0; worker < links_[i].planned.layout.size(); ++worker)
      shipping[i].emplace_back(links_[i].planned, worker);
  }
  // After a failure a link is closed, and its engine says why. It cannot know of our GPU's faults.
  std::vector<std::exception_ptr> faults(links_.size());
  const auto send = [&](const Order& order, const std::shared_ptr<const Snapshot>& bucket) {
    for (size_t i = 0; i < links_.size(); ++i) {
      std::vector<Shipment> shipments;
      for (const BucketShipping& worker : shipping[i])
        shipments.push_back({delivery.sequence, bucket, worker.chunks_for(order)});
      links_[i].senders.start(std::move(shipments), delivery.deadline);
    }
    on_each_link([&](Link& link, size_t i) {
      try {
        link.senders.finish(delivery.deadline);
      } catch (const gpu::Failure&) {
        faults[i] = std::current_exception();
      }
    });
  };
  try {
    delivery.captured->in_rounds(send);
  } catch (const std::exception&) {
    for (Link& link : links_) link.senders.abort();
    throw;
  }
  for (const std::exception_ptr& fault : faults) {
    if (fault) std::rethrow_exception(fault);
  }
}

std::optional<Error> Fleet::on_each_link(const std::function<void(Link&, size_t)>& call) {
  const auto failures = in_parallel(links_.size(), [&](size_t i) { call(links_[i], i); });
  for (size_t i = 0; i < links_.size(); ++i) {
    try {
      if (failures[i]) std::rethrow_exception(failures[i]);
    } catch (const std::exception& error) {
      return from_engine(links_[i].engine, error);
    }
  }
  return std::nullopt;
}

Json Fleet::call(const Link& link, const std::string& name, Json body,
                 const Delivery& delivery) const {
  if (!link.engine.control) return nullptr;
  if (delivery.notes.is_object()) body.update(delivery.notes);
  body["session"] = link.session;
  body["incarnation"] = credentials_.incarnation;
  body["sequence"] = delivery.sequence;
  body["timeout"] = callee_timeout(delivery.deadline);
  return link.engine.control(name, body, delivery.deadline);
}

void Fleet::stage_on(Link& link, const Delivery& delivery) const {
  const Captured& captured = *delivery.captured;
  auto sending = std::async(std::launch::async, [&] {
    captured.snapshot ? link.senders.finish(delivery.deadline) : delivery.streamed.wait();
  });
  std::exception_ptr failure;
  try {
    if (captured.is_early && link.receives_early) call(link, "receive", {}, delivery);
    Json body = version_json(delivery.version.get());
    for (const size_t source : link.planned.plan.sources)
      body["digests"].push_back(source == Plan::kNone ? "" : captured.digests()[source]);
    if (!captured.snapshot) body["rounds"] = captured.rounds;
    require_equal_twins(link, captured);
    call(link, "stage", std::move(body), delivery);
  } catch (const std::exception&) {
    failure = std::current_exception();
    link.senders.abort();
  }
  // The engine's answer says whether all arrived, and why not. It cannot know of our GPU's faults.
  try {
    sending.get();
  } catch (const gpu::Failure&) {
    throw;
  } catch (const std::exception&) {
    link.senders.abort();
  }
  if (failure) std::rethrow_exception(failure);
}

void Fleet::stage(Group& crew, const Delivery& delivery) {
  std::vector<uint8_t> answers(links_.size());
  try {
    crew.agree([&] {
      const auto failure = on_each_link([&](Link& link, size_t i) {
        stage_on(link, delivery);
        answers[i] = 1;
      });
      if (failure) throw Error(*failure);
    });
  } catch (const Error&) {
    // If an engine misses this, the next version replaces what it has staged.
    const bool is_refused = delivery.version.get().digest.empty();
    on_each_link([&](Link& link, size_t i) {
      // No engine will be told to serve it.
      if (link.transport.lends && delivery.captured->snapshot) link.leases.pop_back();
      if (answers[i] != 0 || is_refused)
        call(link, "abort", {}, {.sequence = delivery.sequence, .deadline = after(1)});
    });
    throw;
  }
}

std::vector<EngineReport> Fleet::commit(Group& crew, const Delivery& delivery) {
  enum Field : uint8_t { kDone, kPauseNanoseconds, kServesSnapshot, kStagedOnHost, kFields };
  std::vector<int64_t> outcomes(kFields * links_.size());
  const auto failure = on_each_link([&](Link& link, size_t i) {
    const Json done = call(link, "commit", version_json(delivery.version.get()), delivery);
    if (!link.engine.control) return;
    const std::array<int64_t, kFields> outcome{
        1, static_cast<int64_t>(done.at("pause_seconds").get<double>() * 1e9),
        done.at("serves_snapshot").get<bool>() ? 1 : 0,
        done.at("staged_on_host").get<bool>() ? 1 : 0};
    std::ranges::copy(outcome, &outcomes[kFields * i]);
  });
  crew.sum(outcomes);

  std::vector<EngineReport> reports;
  for (size_t i = 0; i < links_.size(); ++i) {
    Link& link = links_[i];
    const int64_t* outcome = &outcomes[kFields * i];
    if (outcome[kDone] == 0) {
      link.senders.abort();
      continue;
    }
    link.leases.clear();
    if (outcome[kServesSnapshot] != 0) link.leases.push_back(delivery.captured->snapshot);
    reports.push_back({link.engine.name, std::string(link.transport.name), payload_of(link.planned),
                       static_cast<double>(outcome[kPauseNanoseconds]) / 1e9, link.notes});
    if (outcome[kStagedOnHost] != 0) {
      reports.back().notes.emplace_back(
          "staged in pinned host memory: the engine's GPU has no room for a second copy");
    }
  }
  if (reports.size() < links_.size()) {
    crew.agree([&] {
      if (failure) throw Error(*failure);
    });
  }
  return reports;
}

std::vector<EngineReport> Fleet::finish(Group& crew, const Delivery& delivery) {
  try {
    stage(crew, delivery);
    return commit(crew, delivery);
  } catch (const GroupError&) {
    for (Link& link : links_) link.senders.abort();
    throw;
  }
}

void Fleet::release(Deadline deadline) {
  // One that misses this only keeps its memory, and the next version finds what is wrong with it.
  on_each_link(
      [&](Link& link, size_t /*i*/) { call(link, "release", {}, {.deadline = deadline}); });
}

void Fleet::disconnect() {
  for (Link& link : links_) {
    link.senders.clear();
    link.leases.clear();
  }
}

}  // namespace weightsync::trainer_side
