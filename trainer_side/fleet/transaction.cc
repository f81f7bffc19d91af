#include "trainer_side/fleet/transaction.h"

#include "sync/base/in_parallel.h"
#include "trainer_side/plan/send_plan.h"

namespace weightsync::trainer_side {
namespace {

constexpr int kLongestRest = 10;              // timeouts
constexpr int64_t kLeastToMeasure = 1 << 20;  // bytes; the time of less is mostly latency

Json version_json(const Version& version) {
  return {{"step", version.step}, {"digest", version.digest}};
}

}  // namespace

UpdateTransaction::Failures UpdateTransaction::on_each_link(
    const std::function<void(Link&, size_t)>& step) const {
  return in_parallel(participants_.links.size(),
                     [&](size_t i) { step(*participants_.links[i], i); });
}

std::vector<Link*> UpdateTransaction::leave_behind(SocketGroup& socket_group,
                                                   const Failures& failures) {
  std::vector<int64_t> failed(failures.size());
  std::ranges::transform(failures, failed.begin(), [](const auto& each) { return each ? 1 : 0; });
  socket_group.sum(failed);
  std::vector<Link*> left;
  for (size_t i = 0; i < failed.size(); ++i) {
    if (failed[i] == 0) continue;
    Link* link = left.emplace_back(participants_.links[i]);
    link->senders.abort();
    const auto cause = failure_of([&] {
      socket_group.agree([&] {
        if (failures[i]) std::rethrow_exception(failures[i]);
      });
    });
    participants_.absent.push_back({link->engine.name, *cause});
  }
  for (Link* link : left) std::erase(participants_.links, link);
  return left;
}

void UpdateTransaction::require_enough() const {
  if (participants_.listed - participants_.absent.size() < participants_.required)
    throw shortfall(participants_.absent, participants_.listed, participants_.required);
}

void UpdateTransaction::drop_lost_engines(SocketGroup& socket_group) {
  deadline_ = after(timeout_);
  leave_behind(socket_group, on_each_link([](Link& link, size_t /*i*/) {
                 if (!link.senders.connected()) throw Error("the connection was lost");
               }));
  require_enough();
}

void UpdateTransaction::start(const std::vector<uint64_t>& pooled) {
  const Captured& captured = *delivery_.captured;
  // A send that waits on the GPU for the verdict could block the CUDA calls that the verdict needs.
  // With a delta for any engine, none is called before the verdict.
  const bool calls_late = std::ranges::any_of(participants_.links,
                                              [](const Link* link) { return link->holds.valid(); });
  const auto would_wait = [&](const Link* link) {
    return link->transport.sends_by_kernel && (calls_late || !link->receives_early);
  };
  if (std::ranges::any_of(participants_.links, would_wait)) delivery_.version.wait();
  pooled_ = pooled;
  for (Link* link : participants_.links) {
    EnginePayload& load = payloads_.try_emplace(link, *link, captured).first->second;
    if (link->transport.lends) link->leases.push_back(captured.snapshot);
    if (load.may_have_deltas()) continue;
    load.pack();
    ship(*link);
  }
}

void UpdateTransaction::ship(Link& link) {
  std::vector<Shipment> shipments = payloads_.at(&link).ship();
  for (Shipment& shipment : shipments) {
    shipment.sequence = delivery_.sequence;
    shipment.pooled = pooled_;
  }
  link.senders.start(std::move(shipments), deadline_);
}

void UpdateTransaction::settle_and_ship(SocketGroup& socket_group,
                                        const std::vector<Link*>& links) {
  if (links.empty()) return;
  std::vector<int64_t> sums;
  for (const Link* link : links) {
    const auto [bytes, deltas] = payloads_.at(link).pack();
    sums.insert(sums.end(), {bytes, deltas});
  }
  socket_group.sum(sums);
  for (size_t i = 0; i < links.size(); ++i) {
    payloads_.at(links[i]).settle({sums[2 * i], sums[2 * i + 1]});
    ship(*links[i]);
  }
}

void UpdateTransaction::stream() {
  const std::vector<Link*>& links = participants_.links;
  if (links.empty()) return;
  std::vector<std::vector<BucketSendPlan>> shipping(links.size());
  for (size_t i = 0; i < links.size(); ++i) {
    for (size_t worker = 0; worker < links[i]->planned.layout.size(); ++worker)
      shipping[i].emplace_back(links[i]->planned, worker);
  }
  // After a failure a link is closed, and its engine says why. It cannot know of our GPU's faults.
  Failures faults(links.size());
  const auto send = [&](const CapturePlan& order, const std::shared_ptr<const Snapshot>& bucket) {
    // All take each bucket together, so one that stalls must leave the others time for the rest.
    const Deadline by = can_spare_one() ? after(seconds_until(deadline_) / 2) : deadline_;
    for (size_t i = 0; i < links.size(); ++i) {
      std::vector<Shipment> shipments;
      for (const BucketSendPlan& worker : shipping[i])
        shipments.push_back({delivery_.sequence, bucket, worker.chunks_for(order)});
      links[i]->senders.start(std::move(shipments), by);
    }
    on_each_link([&](Link& link, size_t i) {
      try {
        link.senders.finish(by);
      } catch (const gpu::Failure&) {
        faults[i] = std::current_exception();
      }
    });
  };
  try {
    delivery_.captured->in_rounds(send);
  } catch (const std::exception&) {
    for (Link* link : links) link->senders.abort();
    throw;
  }
  for (const std::exception_ptr& fault : faults) {
    if (fault) std::rethrow_exception(fault);
  }
}

Json UpdateTransaction::call(const Link& link, const std::string& name, Json body,
                             Deadline deadline) const {
  if (!link.engine.control) return nullptr;
  if (delivery_.notes.is_object()) body.update(delivery_.notes);
  body["session"] = link.session;
  body["incarnation"] = participants_.incarnation;
  body["sequence"] = delivery_.sequence;
  body["timeout"] = callee_timeout(deadline);
  return link.engine.control(name, body, deadline);
}

Json UpdateTransaction::stage_on(Link& link) const {
  const Captured& captured = *delivery_.captured;
  const EnginePayload* load = captured.snapshot ? &payloads_.at(&link) : nullptr;
  auto sending = spawn([&] {
    if (captured.snapshot) link.senders.finish(deadline_);
  });
  std::exception_ptr failure;
  Json answer;
  try {
    if (captured.is_early && link.receives_early && !link.holds.valid())
      call(link, "receive", {}, deadline_);
    Json body = version_json(delivery_.version.get());
    for (const size_t source : link.planned.plan.sources)
      body["digests"].push_back(source == NameMatch::kNone ? "" : captured.digests()[source]);
    if (load == nullptr) body["rounds"] = captured.rounds;
    if (load != nullptr && !load->announcement().is_null()) body["delta"] = load->announcement();
    if (participants_.links.size() > 1)
      body["linger"] = kGraceSeconds;  // another may take all its time
    link.planned.plan.require_equal_tied(captured.manifest(), captured.digests());
    answer = call(link, "stage", std::move(body), deadline_);
  } catch (const std::exception&) {
    failure = std::current_exception();
    link.senders.abort();
  }
  if (!captured.snapshot) delivery_.streamed.wait();
  // The engine's answer says whether all arrived, and why not. It cannot know of our GPU's faults.
  try {
    sending.get();
  } catch (const gpu::Failure&) {
    throw;
  } catch (const std::exception&) {
    link.senders.abort();
  }
  if (failure) std::rethrow_exception(failure);
  const double seconds = link.senders.seconds_taken();
  if (load != nullptr && load->own_bytes() >= kLeastToMeasure && seconds > 0)
    link.speed = static_cast<double>(load->own_bytes()) / seconds;
  return answer;
}

UpdateTransaction::Failures UpdateTransaction::stage_on_all(SocketGroup& socket_group) {
  const std::vector<Link*>& links = participants_.links;
  std::vector<Link*> unshipped;
  for (Link* link : links) {
    if (delivery_.captured->snapshot && payloads_.at(link).may_have_deltas())
      unshipped.push_back(link);
  }
  // A stalled engine uses up the deadline, and the others' second tries come after it.
  const Deadline for_resending =
      after(seconds_until(deadline_) + (links.size() > 1 ? kGraceSeconds / 2 : 0));
  Failures failures(links.size());
  for (std::vector<Link*> due = links; !due.empty(); unshipped = due) {
    settle_and_ship(socket_group, unshipped);
    std::vector<std::vector<size_t>> wrong(links.size());
    const Failures found = on_each_link([&](Link& link, size_t i) {
      if (std::ranges::find(due, &link) == due.end()) return;
      const Json answer = stage_on(link);
      if (answer.contains("resend")) wrong[i] = answer["resend"].get<std::vector<size_t>>();
      if (!wrong[i].empty() &&
          (!payloads_.contains(&link) || payloads_.at(&link).announcement().is_null()))
        throw Error(Error::kEngine, "it has asked again for what was sent in full");
    });
    std::vector<int64_t> asks(links.size());
    for (size_t i = 0; i < links.size(); ++i) {
      if (found[i]) failures[i] = found[i];
      asks[i] = !found[i] && !wrong[i].empty() ? 1 : 0;
    }
    if (!unshipped.empty()) socket_group.sum(asks);
    due.clear();
    for (size_t i = 0; i < links.size(); ++i) {
      if (asks[i] == 0) continue;
      const Json tensors =
          socket_group.ask([&] { return wrong[i].empty() ? Json() : Json(wrong[i]); });
      payloads_.at(due.emplace_back(links[i])).resend(tensors);
      deadline_ = for_resending;
    }
  }
  return failures;
}

std::optional<std::string> UpdateTransaction::note_base(Link& link, bool wants_full) const {
  const Captured& captured = *delivery_.captured;
  // Lent pages cost nothing to send.
  const bool is_wanted = participants_.delta.value_or(!link.transport.lends);
  const bool takes_delta =
      is_wanted && !wants_full && captured.snapshot && link.transport.carries_deltas();
  link.holds = takes_delta ? captured.verdict : SharedDigests();
  link.densest_delta = !takes_delta          ? 0
                       : participants_.delta ? kDensestDelta
                                             : break_even(link.speed);
  if (takes_delta || participants_.delta != true) return std::nullopt;
  if (!link.transport.carries_deltas()) return cat("it gets no deltas over ", link.transport.name);
  return "it gets no deltas: its weights are partly off their GPU, overlap in memory, or go to a "
         "loader that is lent the trainer's pages";
}

// No engine is told to serve a version that was not staged.
void UpdateTransaction::end_lease(Link& link) const {
  if (link.transport.lends && delivery_.captured->snapshot) link.leases.pop_back();
}

void UpdateTransaction::abort() {
  on_each_link([&](Link& link, size_t /*i*/) {
    end_lease(link);
    call(link, "abort", {}, after(1));
  });
  participants_.links.clear();
}

void UpdateTransaction::stage(SocketGroup& socket_group) {
  const Deadline deadline = deadline_;
  try {
    const Failures failures = stage_on_all(socket_group);
    delivery_.captured->digests();  // a refusal is no fault of the engines, which may have received
    for (Link* link : leave_behind(socket_group, failures)) {
      end_lease(*link);
      if (seconds_until(deadline) < timeout_ / 5 && ++link->timeouts > 1)
        link->rests_until = after(timeout_ * std::min(link->timeouts, kLongestRest));
    }
    require_enough();
  } catch (const Error&) {
    abort();
    throw;
  }
}

std::vector<EngineReport> UpdateTransaction::commit(SocketGroup& socket_group, Deadline deadline) {
  enum Field : uint8_t {
    kDone,
    kPauseNanoseconds,
    kServesSnapshot,
    kStagedOnHost,
    kWantsFull,
    kFields
  };
  std::vector<int64_t> outcomes(kFields * participants_.links.size());
  const Failures failures = on_each_link([&](Link& link, size_t i) {
    const Json done = repeat_if_unanswered(
        [&] { return call(link, "commit", version_json(delivery_.version.get()), deadline); });
    if (!link.engine.control) return;
    const std::array<int64_t, kFields> outcome{
        1, static_cast<int64_t>(done.at("pause_seconds").get<double>() * 1e9),
        done.at("serves_snapshot").get<bool>() ? 1 : 0,
        done.at("staged_on_host").get<bool>() ? 1 : 0, done.value("wants_full", true) ? 1 : 0};
    std::ranges::copy(outcome, &outcomes[kFields * i]);
  });
  socket_group.sum(outcomes);

  std::vector<EngineReport> reports;
  for (size_t i = 0; i < participants_.links.size(); ++i) {
    Link& link = *participants_.links[i];
    const int64_t* outcome = &outcomes[kFields * i];
    if (outcome[kDone] == 0) continue;
    link.timeouts = 0;
    link.leases.clear();
    if (outcome[kServesSnapshot] != 0) link.leases.push_back(delivery_.captured->snapshot);
    const EnginePayload* load = delivery_.captured->snapshot ? &payloads_.at(&link) : nullptr;
    reports.push_back({link.engine.name, std::string(link.transport.name),
                       load != nullptr ? load->bytes_sent() : payload_of(link.planned),
                       static_cast<double>(outcome[kPauseNanoseconds]) / 1e9, link.notes});
    if (outcome[kStagedOnHost] != 0) {
      reports.back().notes.emplace_back(
          "staged in pinned host memory: the engine's GPU has no room for a second copy");
    }
    if (load != nullptr && load->resent() > 0) {
      reports.back().notes.push_back(cat("it did not hold the delta's base, and got ",
                                         load->resent(), " of its tensors in full"));
    }
    if (auto note = note_base(link, outcome[kWantsFull] != 0))
      reports.back().notes.push_back(std::move(*note));
  }
  delivery_.was_committed = !reports.empty();
  if (reports.size() < participants_.links.size()) leave_behind(socket_group, failures);
  participants_.links.clear();
  if (const auto failure = failure_of([&] { require_enough(); })) {
    if (reports.empty()) throw Error(*failure);
    throw Error(failure->kind(),
                cat(failure->what(), "\nThe other engines serve the new version."));
  }
  return reports;
}

Report UpdateTransaction::deliver(SocketGroup& socket_group) {
  const std::vector<Link*> links = participants_.links;
  Report report;
  try {
    const Clock::time_point start = Clock::now();
    socket_group.set_deadline(after(seconds_until(deadline_) + kGraceSeconds));
    stage(socket_group);
    const double staged = report.phases["stage"] = seconds_since(start);
    if (const auto refusal =
            participants_.before_commit ? failure_of(participants_.before_commit) : std::nullopt) {
      abort();
      throw Error(*refusal);
    }
    // The slowest engine must not use up the others' time.
    const Deadline by =
        links.size() > 1 || participants_.before_commit ? after(timeout_) : deadline_;
    socket_group.set_deadline(after(seconds_until(by) + kGraceSeconds));
    report.engines = commit(socket_group, by);
    report.phases["commit"] = seconds_since(start) - staged;
  } catch (const GroupError&) {
    for (Link* link : links) link->senders.abort();
    throw;
  }
  for (const auto& [name, cause] : participants_.absent) report.left_behind[name] = cause.what();
  return report;
}

}  // namespace weightsync::trainer_side
