#include "sync/delivery/transaction.h"

#include <numeric>

#include "sync/base/in_parallel.h"
#include "sync/delivery/send_plan.h"
#include "sync/transport/check_table.h"

namespace weightsync {
namespace {

constexpr int kMaxBackoff = 10;  // the longest backoff, as a multiple of the timeout
constexpr int64_t kMinBytesToMeasure = 1 << 20;  // smaller sends measure mostly latency

void finish_sending(EngineLink& link, Deadline deadline) {
  try {
    link.senders.finish(deadline);
  } catch (const DeviceFailure&) {
    link.has_rdma_failed |= link.transport.uses_rdma();
    throw;
  }
}

}  // namespace

UpdateTransaction::UpdateTransaction(Participants participants, Delivery delivery, double timeout,
                                     LinkDeadlines::MayRenew may_renew)
    : participants_(std::move(participants)),
      delivery_(std::move(delivery)),
      timeout_(timeout),
      deadlines_(participants_.links, timeout, !delivery_.held->snapshot, std::move(may_renew)) {}

UpdateTransaction::Failures UpdateTransaction::on_each_link(
    const std::function<void(EngineLink&, size_t)>& step) const {
  return in_parallel(participants_.links.size(),
                     [&](size_t i) { step(*participants_.links[i], i); });
}

std::vector<EngineLink*> UpdateTransaction::drop_failed_links(SocketGroup& socket_group,
                                                              const Results& results) {
  const Failures& failures = results.failures;
  std::vector<EngineLink*> left;
  for (size_t i = 0; i < failures.size(); ++i) {
    if (!results.has_failed[i]) continue;
    EngineLink* link = left.emplace_back(participants_.links[i]);
    link->senders.abort();
    const auto cause = failure_of([&] {
      socket_group.run_on_all([&] {
        if (failures[i]) std::rethrow_exception(failures[i]);
      });
    });
    participants_.absent.push_back({link->engine.name, *cause});
  }
  for (EngineLink* link : left) std::erase(participants_.links, link);
  return left;
}

void UpdateTransaction::require_enough() const {
  if (participants_.listed - participants_.absent.size() < participants_.required)
    throw shortfall(participants_.absent, participants_.listed, participants_.required);
}

void UpdateTransaction::drop_lost_engines(SocketGroup& socket_group) {
  deadlines_.restart();
  const auto require_connected = [](EngineLink& link, size_t /*i*/) {
    if (!link.senders.connected())
      throw Error("the connection was lost, or an earlier version has failed on it");
  };
  drop_failed_links(socket_group,
                    deadlines_.run(socket_group, participants_.links, require_connected));
  require_enough();
}

void UpdateTransaction::start(const std::vector<uint64_t>& pooled) {
  const HeldVersion& held = *delivery_.held;
  pooled_ = pooled;
  const auto may_share_check = [](const EngineLink* link) {
    return link->engine.control && link->transport.placement == Placement::kSharedHost;
  };
  if (std::ranges::count_if(participants_.links, may_share_check) > 1) {
    // Only one rank makes the table, so it must not throw. With no table, each engine checks alone.
    failure_of([&] {
      const int64_t size = check_table_bytes(held.snapshot->memory->size());
      check_table_ = std::make_shared<Fd>(create_memory_file(size));
    });
  }
  for (EngineLink* link : participants_.links) {
    if (!link->send_plan || link->send_plan->outputs != held.outputs)
      link->send_plan.emplace(link->planned, link->localities, held.outputs);
    EnginePayload& payload = payloads_.try_emplace(link, *link, held).first->second;
    if (link->transport.maps_snapshot) link->leases.push_back(held.snapshot);
    if (payload.may_have_deltas()) continue;
    payload.pack();
    ship(*link);
  }
}

std::vector<std::future<void>> UpdateTransaction::kernel_sends() {
  std::vector<std::future<void>> sends;
  for (const EngineLink* link : participants_.links) {
    if (link->transport.sends_by_kernel)
      sends.push_back(kernel_sends_[link].emplace().get_future());
  }
  return sends;
}

void UpdateTransaction::ship(EngineLink& link) {
  std::vector<Shipment> shipments = payloads_.at(&link).ship();
  for (Shipment& shipment : shipments) {
    shipment.sequence = delivery_.request.version.sequence;
    shipment.pooled = pooled_;
    if (link.engine.control) shipment.check_table = check_table_;
  }
  link.senders.start(std::move(shipments), deadlines_.of(link));
}

void UpdateTransaction::agree_and_send(SocketGroup& socket_group,
                                       const std::vector<EngineLink*>& links) {
  if (links.empty()) return;
  std::vector<int64_t> sums;
  for (const EngineLink* link : links) {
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
  const std::vector<EngineLink*>& links = participants_.links;
  if (links.empty()) return;
  std::vector<std::vector<BucketSendPlan>> send_plans(links.size());
  for (size_t i = 0; i < links.size(); ++i) {
    for (size_t worker = 0; worker < links[i]->planned.layout.size(); ++worker)
      send_plans[i].emplace_back(links[i]->planned, worker, links[i]->localities[worker]);
  }
  // A failed send closes its link, and the engine's answer to `stage` gives the reason. Only faults
  // of our own devices are collected here, because the engine cannot know of them.
  Failures device_faults(links.size());
  const auto send = [&](size_t first, const OutputRanges& outputs,
                        const std::shared_ptr<const Snapshot>& bucket) {
    // All engines receive each bucket together, so a stalled engine must leave the others time for
    // the remaining buckets.
    Deadline by = deadlines_.of(*links.front());
    if (can_spare_one()) by = by.plus(-seconds_until(by) / 2);
    for (size_t i = 0; i < links.size(); ++i) {
      std::vector<Shipment> shipments;
      for (const BucketSendPlan& worker : send_plans[i])
        shipments.push_back(
            {delivery_.request.version.sequence, bucket, worker.chunks_for(first, outputs)});
      links[i]->senders.start(std::move(shipments), by);
    }
    on_each_link([&](EngineLink& link, size_t i) {
      try {
        finish_sending(link, by);
      } catch (const DeviceFailure&) {
        device_faults[i] = std::current_exception();
      }
    });
  };
  try {
    delivery_.held->for_each_bucket(send);
  } catch (const std::exception&) {
    for (EngineLink* link : links) link->senders.abort();
    throw;
  }
  for (const std::exception_ptr& fault : device_faults) {
    if (fault) std::rethrow_exception(fault);
  }
}

UpdateRequest UpdateTransaction::request_for(const EngineLink& link, const Version& version) const {
  UpdateRequest request = delivery_.request;
  request.session = link.session;
  request.version = version;
  return request;
}

// Finishes the send on another thread, while this thread makes the control calls: `receive`, if the
// engine can start before the digests are known, and then `stage` with the digests.
std::vector<size_t> UpdateTransaction::stage_on(EngineLink& link, const PeerRoute& route) {
  const Control& control = link.engine.control;
  const HeldVersion& held = *delivery_.held;
  const EnginePayload* payload = held.snapshot ? &payloads_.at(&link) : nullptr;
  const Deadline deadline = deadlines_.of(link);
  auto sending = spawn([&] {
    const auto found = kernel_sends_.find(&link);
    const std::optional<std::promise<void>> until_sent =
        found == kernel_sends_.end() ? std::nullopt : std::exchange(found->second, std::nullopt);
    if (held.snapshot) finish_sending(link, deadline);
  });
  std::exception_ptr failure;
  std::vector<size_t> to_resend;
  try {
    StageRequest request{.update = request_for(link, delivery_.request.version),
                         .adapter = delivery_.adapter};
    request.update.route = route;
    if (control && held.is_early && !link.swaps_in_place && !link.delta_base.valid())
      ask(control, calls::kReceive, request.update, deadline);
    request.update.version = delivery_.version.get();
    link.planned.match.require_equal_tied(held.manifest(), held.digests());
    if (control) {
      for (const size_t source : link.planned.match.sources)
        request.digests.push_back(source == NameMatch::kNone ? Digest() : held.digests()[source]);
      if (payload == nullptr) request.rounds = held.rounds;
      if (payload != nullptr) request.delta = payload->delta_size();
      if (participants_.links.size() > 1)  // another engine may need its whole timeout
        request.update.commit_delay = std::max(request.update.commit_delay, kGraceSeconds);
      to_resend = ask(control, calls::kStage, request, deadline);
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
    link.senders.abort();
  }
  if (!held.snapshot) delivery_.streamed.wait();
  // The engine's answer says whether everything arrived, and why not. So a send error is thrown
  // only if it is a fault of our own devices, which the engine cannot know of.
  try {
    sending.get();
  } catch (const DeviceFailure&) {
    throw;
  } catch (const std::exception&) {
    link.senders.abort();
  }
  if (failure) std::rethrow_exception(failure);
  const double seconds = link.senders.seconds_taken();
  if (payload == nullptr || route.has_upstream() || seconds <= 0) return to_resend;
  const int64_t bytes = std::reduce(payload->own_bytes().begin(), payload->own_bytes().end());
  if (bytes >= kMinBytesToMeasure) link.speed = static_cast<double>(bytes) / seconds;
  return to_resend;
}

FanOut::OfferAnswers UpdateTransaction::answers_of(const EngineLink& link) const {
  FanOut::OfferAnswers answers;
  for (size_t worker = 0; const int64_t bytes : payloads_.at(&link).own_bytes()) {
    const bool was_declined = link.senders.was_declined(worker++);
    answers.declined_bytes += was_declined ? bytes : 0;
    answers.workers_from_sender += was_declined ? 0 : 1;
  }
  return answers;
}

// Each pass starts the sends that have not started, and stages on the pending links in parallel. An
// engine that could not rebuild some tensors from a delta answers with a list of them. The ranks
// share that list, and the engine's link is pending again in the next pass. The same goes for
// tensors that have come wrong from a peer.
UpdateTransaction::Results UpdateTransaction::stage_on_all(SocketGroup& socket_group) {
  const std::vector<EngineLink*>& links = participants_.links;
  std::vector<EngineLink*> unsent;
  for (EngineLink* link : links) {
    if (delivery_.held->snapshot && payloads_.at(link).may_have_deltas()) unsent.push_back(link);
  }
  Results all{Failures(links.size()), std::vector<bool>(links.size())};
  socket_group.set_timeout(timeout_ + kGraceSeconds);
  if (delivery_.held->snapshot)
    fan_out_ = FanOut(socket_group, links, participants_.fan_out, participants_.serving, timeout_);
  deadlines_.restart();
  for (std::vector<EngineLink*> pending = links; !pending.empty(); unsent = pending) {
    agree_and_send(socket_group, unsent);
    deadlines_.restart();
    std::vector<std::vector<size_t>> to_resend(links.size());
    std::vector<int64_t> wants_resend(links.size());
    const auto stage_if_pending = [&](EngineLink& link, size_t i) {
      if (all.failures[i]) std::rethrow_exception(all.failures[i]);
      if (std::ranges::find(pending, &link) == pending.end()) return;
      const PeerRoute route = fan_out_.route_of(link);
      to_resend[i] = stage_on(link, route);
      if (to_resend[i].empty()) return;
      if (!route.has_upstream() && !(payloads_.contains(&link) && payloads_.at(&link).delta_size()))
        throw Error(Error::kEngine, "it has asked again for what was sent in full");
      wants_resend[i] = 1;
    };
    all = deadlines_.run(socket_group, links, stage_if_pending, wants_resend);
    fan_out_.record_answers(socket_group, [&](const EngineLink& link) { return answers_of(link); });
    pending.clear();
    std::map<const EngineLink*, Json> resends;
    for (size_t i = 0; i < links.size(); ++i) {
      if (wants_resend[i] == 0) continue;
      const Json tensors = socket_group.broadcast_result(
          [&] { return to_resend[i].empty() ? Json() : Json(to_resend[i]); });
      payloads_.at(pending.emplace_back(links[i])).resend(tensors);
      resends[links[i]] = tensors;
    }
    fan_out_.narrow_to(resends);
    if (!pending.empty()) deadlines_.restart();  // for the sends that the next pass starts
  }
  return all;
}

std::optional<std::string> UpdateTransaction::update_delta_base(EngineLink& link,
                                                                bool wants_full) const {
  const HeldVersion& held = *delivery_.held;
  // By default, use no deltas if the engine maps the snapshot, because that copies nothing.
  // But a delta may fit on a GPU that has no room for a full version, which shortens the pause.
  const bool is_wanted =
      participants_.delta.value_or(!link.transport.maps_snapshot || link.has_full_gpu);
  const bool takes_delta =
      is_wanted && !wants_full && held.snapshot && link.transport.carries_deltas();
  link.delta_base = takes_delta ? held.pending_digests : SharedDigests();
  link.densest_delta = !takes_delta                               ? 0
                       : participants_.delta || link.has_full_gpu ? kDensestDelta
                                                                  : break_even(link.speed);
  if (takes_delta || participants_.delta != true) return std::nullopt;
  if (!link.transport.carries_deltas()) return cat("it gets no deltas over ", link.transport.name);
  return "it gets no deltas: its weights are partly off their GPU, overlap in memory, or go to a "
         "loader that is lent the trainer's pages";
}

// Ends the lease that `start` took. That is safe because this engine will not be told to commit.
void UpdateTransaction::end_lease(EngineLink& link) const {
  if (link.transport.maps_snapshot && delivery_.held->snapshot) link.leases.pop_back();
}

void UpdateTransaction::abort() {
  on_each_link([&](EngineLink& link, size_t /*i*/) {
    end_lease(link);
    if (!link.engine.control) return;
    ask(link.engine.control, calls::kAbort, request_for(link, delivery_.request.version),
        after(kReplySeconds));
  });
  participants_.links.clear();
}

void UpdateTransaction::stage(SocketGroup& socket_group) {
  try {
    const Results results = stage_on_all(socket_group);
    // Throws if the digest check refused the version. That is no fault of the engines, even if they
    // have received it already.
    delivery_.held->digests();
    for (EngineLink* link : drop_failed_links(socket_group, results)) {
      end_lease(*link);
      if (seconds_until(deadlines_.of(*link)) < timeout_ / 5 && ++link->timeouts > 1)
        link->backoff_until = after(timeout_ * std::min(link->timeouts, kMaxBackoff));
    }
    require_enough();
  } catch (const Error&) {
    abort();
    throw;
  }
}

std::vector<EngineReport> UpdateTransaction::commit(SocketGroup& socket_group) {
  enum Field : uint8_t {
    kDone,
    kPauseNanoseconds,
    kServesSnapshot,
    kStagedOnHost,
    kWantsFull,
    kHoldsPrevious,
    kFields
  };
  std::vector<int64_t> outcomes(kFields * participants_.links.size());
  const auto commit_on = [&](EngineLink& link, size_t i) {
    if (!link.engine.control) return;
    const UpdateRequest request = request_for(link, delivery_.version.get());
    CommitAnswer done;
    try {
      repeat_if_unanswered(
          [&] { done = ask(link.engine.control, calls::kCommit, request, deadlines_.of(link)); });
    } catch (const Unanswered& error) {
      throw Error(error.kind(),
                  cat(error.what(), ". It was told to commit, and may serve the version"));
    }
    const std::chrono::nanoseconds pause = Clock::duration_of(done.pause_seconds);
    const std::array<int64_t, kFields> outcome{1,
                                               pause.count(),
                                               done.serves_snapshot ? 1 : 0,
                                               done.staged_on_host ? 1 : 0,
                                               done.wants_full ? 1 : 0,
                                               done.holds_previous ? 1 : 0};
    std::ranges::copy(outcome, &outcomes[kFields * i]);
  };
  deadlines_.restart();
  const Results results = deadlines_.run(socket_group, participants_.links, commit_on, outcomes);

  std::vector<EngineReport> reports;
  for (size_t i = 0; i < participants_.links.size(); ++i) {
    EngineLink& link = *participants_.links[i];
    const int64_t* outcome = &outcomes[kFields * i];
    if (outcome[kDone] == 0) continue;
    link.timeouts = 0;
    link.has_committed = true;
    link.version_id = delivery_.version.get().id();
    link.is_refusal_harmless = outcome[kHoldsPrevious] == 0;
    link.leases.clear();
    if (outcome[kServesSnapshot] != 0) link.leases.push_back(delivery_.held->snapshot);
    const EnginePayload* payload = delivery_.held->snapshot ? &payloads_.at(&link) : nullptr;
    reports.push_back({link.engine.name, std::string(link.transport.name),
                       payload != nullptr ? payload->bytes_shipped() : link.full_bytes,
                       static_cast<double>(outcome[kPauseNanoseconds]) / 1e9, link.notes,
                       link.backend});
    fan_out_.add_to_report(link, reports.back());
    if (payload == nullptr || !payload->delta_size())
      link.has_full_gpu = outcome[kStagedOnHost] != 0;
    if (outcome[kStagedOnHost] != 0) {
      reports.back().notes.emplace_back(
          "staged in pinned host memory: the engine's GPU has too little free memory for a second "
          "copy");
    }
    if (payload != nullptr && payload->resent() > 0) {
      reports.back().notes.push_back(
          cat(link.delta_base.valid() ? "it did not hold the delta's base"
                                      : "it had wrong values from its peer",
              ", and got ", payload->resent(), " of its tensors in full"));
    }
    if (auto note = update_delta_base(link, outcome[kWantsFull] != 0))
      reports.back().notes.push_back(std::move(*note));
  }
  delivery_.was_committed = !reports.empty();
  drop_failed_links(socket_group, results);
  participants_.links.clear();
  if (const auto failure = failure_of([&] { require_enough(); })) {
    if (reports.empty()) throw Error(*failure);
    throw Error(failure->kind(),
                cat(failure->what(), "\nThe other engines serve the new version."));
  }
  return reports;
}

Report UpdateTransaction::deliver(SocketGroup& socket_group) {
  const std::vector<EngineLink*> links = participants_.links;
  Report report;
  try {
    const Clock::time_point start = Clock::now();
    stage(socket_group);
    const double staged = report.phases["stage"] = seconds_since(start);
    if (const auto refusal =
            participants_.before_commit ? failure_of(participants_.before_commit) : std::nullopt) {
      abort();
      throw Error(*refusal);
    }
    report.engines = commit(socket_group);
    report.phases["commit"] = seconds_since(start) - staged;
  } catch (const GroupError&) {
    for (EngineLink* link : links) link->senders.abort();
    throw;
  }
  for (const auto& [name, cause] : participants_.absent) report.left_behind[name] = cause.what();
  return report;
}

}  // namespace weightsync
