#include "server_side/swap/swapper.h"

#include "server_side/fan_out/served_chunks.h"
#include "server_side/memory/overlap.h"
#include "sync/gpu/memory.h"

namespace weightsync::server_side {
namespace {

// A worker keeps its second buffer for the next full version only beside a delta up to this size.
// So it never holds much more than its slices again. On a GPU, a decoded delta is several times as
// large.
constexpr int64_t kLargestDeltaBesideSpare = 4 << 20;

// Whether every slot has its own source. Two slots cannot both be served from one source's pages,
// since that would tie them.
bool is_one_to_one(const std::vector<size_t>& leaders) {
  for (size_t i = 0; i < leaders.size(); ++i) {
    if (leaders[i] != i) return false;
  }
  return true;
}

// Returns the digests that the slots must have once they are staged. A kept slot is not staged.
Digests digests_to_stage(const IncomingVersion& incoming) {
  Digests digests = incoming.request.digests;
  for (const size_t slot : incoming.session.kept_slots) digests.at(slot) = {};
  return digests;
}

}  // namespace

void Swapper::require_writable(const SlotViews& views, const Staged& staged) const {
  staged.edits ? slots_.require_editable(views) : strategy_->require_writable(views, staged);
}

void Swapper::use_session(const Session& session) {
  strategy_->require_can_keep(session.kept_slots);
  leaders_ = session.leaders;
  if (!slots_.keep(session.kept_slots, session.offered)) return;
  strategy_->drop_spare();
  bytes_ = std::max(bytes_, total_bytes(slots_.manifest()));
}

bool Swapper::adopts(const Session& session, bool in_buckets) const {
  return session.data_receiver->maps_snapshot() && !in_buckets && slots_.are_whole() &&
         is_one_to_one(session.leaders) && strategy_->may_adopt();
}

WorkerStaging Swapper::staging_for(const Session& session, bool in_buckets) const {
  if (strategy_->stages_in_pause()) return {"in_place"};
  if (adopts(session, in_buckets)) return {"snapshot"};
  const int64_t bytes = slots_.bytes_with(session.kept_slots, session.offered);
  if (!slots_.device().is_gpu()) return {"host", bytes};
  const Memory* kept = strategy_->memory_for_next();
  const std::optional<Loader>& loader = slots_.hooks().loader;
  const bool fits = kept != nullptr ? kept->device().is_gpu()
                                    : (!loader || loader->may_take_free_memory) &&
                                          gpu::can_spare(slots_.device().index, bytes);
  return {fits ? "gpu" : "pinned", bytes};
}

void Swapper::drop_staged_and_previous() {
  next_.reset();
  strategy_->drop_previous();
}

void Swapper::receive(const Session& session, const UpdateRequest& update,
                      std::optional<size_t> rounds, Deadline deadline) {
  if (strategy_->stages_in_pause()) throw Error("an update in place needs its digests first");
  drop_staged_and_previous();
  SharedViews views = strategy_->locate();
  const bool is_adopted = adopts(session, rounds.has_value());
  is_adopted ? release() : slots_.release();
  const Staging::Targets to =
      is_adopted ? Staging::Targets() : while_busy([&] { return strategy_->destinations(*views); });
  std::unique_ptr<Staging> staging = session.peers->receive(
      *session.data_receiver, update, rounds.value_or(1),
      [&] { return while_busy([&] { return slots_.begin_staging(session.leaders, to); }); },
      deadline);
  next_ = {.version = update.version,
           .staging = std::move(staging),
           .is_adopted = is_adopted,
           .located = std::move(views)};
}

std::vector<DigestSum> Swapper::stage(const IncomingVersion& incoming, Deadline commit_due) {
  const auto& [session, request, order, deadline] = incoming;
  const Version& version = request.update.version;
  if (strategy_->stages_in_pause()) {
    stage_in_pause(incoming);
    gate_.invalidate_at(commit_due);
    return next_->staged.sums;
  }
  const bool was_received = next_ && next_->staging &&
                            next_->version.incarnation == version.incarnation &&
                            next_->version.sequence == version.sequence;
  if (!was_received) receive(session, request.update, request.rounds, deadline);
  PendingVersion next = *std::exchange(next_, std::nullopt);
  next.version = version;
  next.staged = verify(*std::exchange(next.staging, nullptr), incoming);
  if (request.update.route.has_upstream() && !has_right_digests(next.staged, incoming))
    return next.staged.sums;
  require_writable(*next.located, next.staged);
  make_ready(std::move(next), incoming);
  return next_->staged.sums;
}

bool Swapper::has_right_digests(const Staged& staged, const IncomingVersion& incoming) const {
  return first_wrong(slots_.manifest(), staged.sums, digests_to_stage(incoming)) == nullptr;
}

Staged Swapper::verify(Staging& staging, const IncomingVersion& incoming) {
  const bool may_be_wrong = incoming.request.update.route.has_upstream();
  return while_busy([&] {
    return staging.verify(may_be_wrong ? Digests(slots_.manifest().size())
                                       : digests_to_stage(incoming));
  });
}

void Swapper::make_ready(PendingVersion next, const IncomingVersion& incoming) {
  owes_end_ = true;
  while_busy([&] { strategy_->prepare(next, incoming); });
  next_ = std::move(next);
}

// Steps:
// 1. Find the base: the slots, or the version that a loader last got.
// 2. Receive the delta. A compact delta is held as edits, which the commit applies to the slots.
//    Otherwise the whole version is rebuilt in a second copy. With no usable base, the delta is
//    received and discarded.
// 3. Hash the result, and stage it only if it matches the digests.
std::optional<std::vector<DigestSum>> Swapper::stage_delta(const IncomingVersion& incoming) {
  const auto& [session, request, order, deadline] = incoming;
  const Manifest& slots = slots_.manifest();
  const bool edits = request.delta->is_compact && strategy_->applies_edits();
  if (strategy_->stages_in_pause() && !edits) throw Error("the engine cannot take such a delta");
  drop_staged_and_previous();
  const std::optional<Slots::HeldViews> held = strategy_->delta_base();
  std::vector<TensorView> base = held ? *held->views : SlotViews();
  if (edits) slots_overlap_ = held && !held->views->overlaps().empty();
  const bool declines =
      !held || (edits && slots_overlap_) || slots_.first_offloaded(base) != nullptr;

  if (edits && request.delta->bytes > kLargestDeltaBesideSpare) strategy_->drop_spare();
  Staging::Targets to;
  if (!edits && !declines) to = while_busy([&] { return strategy_->destinations(base); });
  to.base = std::move(base);
  const auto begin = [&] {
    return edits || declines ? slots_.begin_edits(incoming.session.leaders, to.base)
                             : slots_.begin_staging(incoming.session.leaders, to);
  };
  const std::unique_ptr<Staging> staging =
      session.peers->receive(*session.data_receiver, request.update, 1, begin, deadline);
  if (declines) return std::nullopt;
  Staged staged = while_busy([&] { return staging->verify(Digests(slots.size())); });
  if (edits) staged.base = held->views;
  if (has_right_digests(staged, incoming))
    make_ready({.version = request.update.version, .staged = staged}, incoming);
  return staged.sums;
}

std::vector<DigestSum> Swapper::restage_previous(const Version& version) {
  next_ = {.version = version, .staged = strategy_->restage_previous()};
  return next_->staged.sums;
}

Shipment::More Swapper::served_chunks() const {
  const auto held = std::make_shared<std::optional<Slots::HeldViews>>(strategy_->delta_base());
  if (!*held || (*held)->views->size() != leaders_.size())
    throw Error("it has no copy of the version that it serves");
  return served_chunks_of(*(*held)->views, leaders_, held);
}

void Swapper::stage_in_pause(const IncomingVersion& incoming) {
  const auto& [session, request, order, deadline] = incoming;
  if (!pause_) throw Error("the update was aborted");
  drop_staged_and_previous();
  const Version& version = request.update.version;
  Staging::Targets to = strategy_->destinations(*pause_->views);
  if (request.update.route.passes_on) {
    to.span = WeightBuffer::spanning(to.views, slots_.device());
    pause_->forwarding = session.peers;
  }
  const auto begin = [&] { return slots_.begin_staging(incoming.session.leaders, to); };
  std::unique_ptr<Staging> staging;
  try {
    staging = session.peers->receive(*session.data_receiver, request.update,
                                     request.rounds.value_or(1), begin, deadline);
  } catch (const std::exception&) {
    may_have_written_ |= *to.has_written;
    throw;
  }
  may_have_written_ |= *to.has_written;
  next_ = {.version = version, .staged = verify(*staging, incoming)};
}

int64_t Swapper::pause(const Session* session, std::optional<int64_t> pins, InFlight in_flight,
                       Deadline drained_by, Deadline deadline) {
  pause_.reset();
  std::optional<BusyTimer::Scope> draining(std::in_place, busy_, drained_by);
  const auto has_sender_gone = [&] {
    return session != nullptr && !session->data_receiver->connected();
  };
  int64_t taken = 0;
  try {
    taken = gate_.close(pins, deadline.capped_at(drained_by), has_sender_gone);
  } catch (const Error&) {
    if (has_sender_gone()) throw Error("the sender has disconnected during the drain");
    const bool is_silent = session != nullptr && Clock::now() >= deadline &&
                           Clock::now() < drained_by && gate_.state().has_pins;
    if (is_silent)
      throw Error("timed out during the drain, as the sender or a worker has gone silent");
    throw;
  }
  if (taken > pins.value_or(taken)) return taken;
  const Clock::time_point asked = Clock::now();
  owes_end_ = true;
  if (in_flight != InFlight::kFinish) draining.reset();
  if (slots_.hooks().pause)
    slots_.hooks().pause(in_flight, draining ? deadline.capped_at(drained_by) : deadline);
  draining.reset();
  PauseState pause{in_flight == InFlight::kFinish ? Clock::now() : asked,
                   slots_.was_recalled() ? strategy_->locate() : strategy_->slots_to_write()};
  if (next_ && !next_->staging) require_writable(*pause.views, next_->staged);
  slots_.await_queued_work(deadline);
  if (next_ && next_->staged.edits) slots_.require_same_outcome(*pause.views, next_->staged);
  pause_ = std::move(pause);
  return taken;
}

SwapResult Swapper::commit(const Version& version, Deadline deadline) {
  if (!pause_ || !next_ || next_->staging || next_->version.id() != version.id())
    throw Error("the update was aborted");
  gate_.stop_timer();
  // The version's memory moves into the pause state, so that it is freed after the pause.
  PendingVersion& next = pause_->committed.emplace(*std::exchange(next_, std::nullopt));
  may_have_written_ = true;
  if (next.load) next.load();
  SwapResult result = next.load ? SwapResult() : strategy_->commit(next, *pause_->views, deadline);
  const std::shared_ptr<WeightBuffer>& buffer = next.staged.buffer;
  result.staged_on_host = buffer && buffer->memory->device() != slots_.device();
  result.wants_full |= slots_overlap_;
  result.hook_failure = install(next.version);
  return result;
}

std::string Swapper::install(const Version& version) {
  std::string failure;
  gate_.install(version, [&] {
    try {
      if (slots_.hooks().on_commit) slots_.hooks().on_commit(version.step);
    } catch (const std::exception& error) {
      failure = cat("on_commit failed after the swap: ", error.what());
    } catch (...) {
      failure = "on_commit failed after the swap";
    }
  });
  return failure;
}

void Swapper::stop_forwarding() {
  if (pause_ && pause_->forwarding) pause_->forwarding->finish_forwarding();
}

void Swapper::end_in_engine() {
  if (std::exchange(owes_end_, false) && slots_.hooks().end) slots_.hooks().end();
}

double Swapper::resume() {
  if (!pause_ || !pause_->committed) throw Error("the update was aborted");
  gate_.stop_timer();
  stop_forwarding();
  end_in_engine();
  const PauseState pause = *std::exchange(pause_, std::nullopt);
  const double seconds = seconds_since(pause.start);
  may_have_written_ = false;
  gate_.open();
  if (pause.committed->is_adopted) strategy_->drop_spare();
  return seconds;
}

void Swapper::abort_update(const std::string& reason, bool invalidates) {
  stop_forwarding();
  std::exchange(may_have_written_, false) || invalidates ? gate_.invalidate(reason) : gate_.open();
  next_.reset();
  pause_.reset();
  try {
    end_in_engine();
  } catch (const std::exception& error) {
    gate_.invalidate(cat("it could not resume (", error.what(), ")"));
  }
}

}  // namespace weightsync::server_side
