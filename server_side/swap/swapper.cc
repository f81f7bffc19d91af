#include "server_side/swap/swapper.h"

#include <array>
#include <cstring>

#include "server_side/memory/file_backed.h"
#include "server_side/memory/overlap.h"
#include "sync/transport/snapshot_generation.h"

namespace weightsync::server_side {
namespace {

// In the order of the enum.
constexpr std::array<std::string_view, 3> kModes{"flip", "copy", "in_place"};

// Whether every slot has its own source. Two slots cannot both be served from one source's pages,
// since that would tie them.
bool is_one_to_one(const std::vector<size_t>& leaders) {
  for (size_t i = 0; i < leaders.size(); ++i) {
    if (leaders[i] != i) return false;
  }
  return true;
}

void receive_all(const Session& session, uint64_t sequence, std::optional<size_t> rounds,
                 Staging& staging, Deadline deadline) {
  for (size_t round = 0; round < rounds.value_or(1); ++round)
    session.data_receiver->receive(sequence, staging, deadline);
}

}  // namespace

std::string_view name_of(SwapMode mode) {
  return kModes[static_cast<size_t>(mode)];
}

SwapMode swap_mode_named(std::string_view name) {
  const auto* found = std::ranges::find(kModes, name);
  if (found == kModes.end())
    throw Error(cat("there is no swap mode '", name, "'; the choices are flip, copy, in_place"));
  return static_cast<SwapMode>(found - kModes.begin());
}

Swapper::Swapper(Slots& slots, SwapMode mode, Gate& gate)
    : slots_(slots), mode_(mode), gate_(gate) {
  if (const std::optional<Loader>& loader = slots_.hooks().loader) {
    if (mode_ != SwapMode::kCopy) throw Error("a loader has no swap mode but copy");
    loader_.emplace(*loader);
  }
  if (mode_ == SwapMode::kFlip && (!slots_.hooks().flip || !slots_.are_whole()))
    throw Error("a flip cannot move slots or slices. Use the swap mode copy or in_place");
  if (mode_ == SwapMode::kInPlace || slots_.device().is_gpu()) locate();
}

std::vector<TensorView> Swapper::locate() const {
  std::vector<TensorView> views = slots_.locate();
  if (mode_ == SwapMode::kInPlace || (mode_ == SwapMode::kCopy && slots_.device().is_gpu())) {
    require_apart(slots_.manifest(), views,
                  ". Give each its own in the engine, or use the swap mode flip");
  }
  for (size_t i = 0; mode_ == SwapMode::kFlip && i < views.size(); ++i) {
    if (views[i].device == slots_.device()) continue;
    throw Error(cat("a flip would move ", slots_.manifest()[i].name(), " from the CPU to ",
                    slots_.device().name(), ". Use the swap mode copy"));
  }
  return views;
}

// Overlap can be legitimate: PEFT ties an adapter on the head to the transpose of the adapter on
// the embeddings.
void Swapper::require_writable(const std::vector<TensorView>& views, const Staged& staged) const {
  if (staged.edits) return slots_.require_editable(views);
  if (mode_ != SwapMode::kCopy) return;
  require_agreement(slots_.manifest(), views, [&](size_t i) { return staged.slot_ranges[i].data; });
}

void Swapper::use_session(const Session& session) {
  if (mode_ == SwapMode::kFlip && !session.kept_slots.empty())
    throw Error("a flip moves every tensor. To keep some, use the swap mode copy or in_place");
  if (slots_.keep(session.kept_slots, session.offered)) spare_.reset();
}

void Swapper::drop_staged_and_previous() {
  next_.reset();
  previous_.reset();
  undo_.reset();
}

Staging::Destinations Swapper::spare_destinations() {
  const Manifest& slots = slots_.manifest();
  if (!loader_ && !spare_)
    spare_ = WeightBuffer::allocate(slots, slots_.allocator(mode_ == SwapMode::kFlip));
  const std::shared_ptr<WeightBuffer> buffer = loader_ ? loader_->free_buffer(slots) : spare_;
  return {buffer->views(slots), buffer};
}

void Swapper::receive(const Session& session, uint64_t sequence, std::optional<size_t> rounds,
                      Deadline deadline) {
  if (mode_ == SwapMode::kInPlace) throw Error("an update in place needs its digests first");
  drop_staged_and_previous();
  std::vector<TensorView> views = locate();
  const bool flips = mode_ == SwapMode::kFlip;
  // Adopt the trainer's snapshot, with no copy, where possible. A flip on a GPU cannot, because
  // nothing would keep the engine's writes out of the snapshot.
  const bool adopts = session.data_receiver->lends() && !rounds && slots_.are_whole() &&
                      is_one_to_one(session.leaders) && (!loader_ || loader_->may_adopt()) &&
                      !(flips && slots_.device().is_gpu());
  if (adopts) release();
  std::unique_ptr<Staging> staging = slots_.begin_staging(
      session.leaders, adopts ? Staging::Destinations() : spare_destinations());
  receive_all(session, sequence, rounds, *staging, deadline);
  next_ = {.version = {.incarnation = session.credentials.incarnation, .sequence = sequence},
           .staging = std::move(staging),
           .adopted = adopts,
           .located = std::move(views)};
}

std::vector<DigestSum> Swapper::stage(const Session& session, const IncomingVersion& incoming,
                                      Deadline deadline) {
  const Version& version = incoming.version;
  if (mode_ == SwapMode::kInPlace) {
    stage_in_place(session, incoming, deadline);
    return next_->staged.sums;
  }
  const bool was_received = next_ && next_->staging &&
                            next_->version.incarnation == version.incarnation &&
                            next_->version.sequence == version.sequence;
  if (!was_received) receive(session, version.sequence, incoming.rounds, deadline);
  PendingVersion next = *std::exchange(next_, std::nullopt);
  next.version = version;
  next.staged = std::exchange(next.staging, nullptr)->verify(incoming.digests);
  require_writable(next.located, next.staged);
  make_ready(std::move(next), incoming.notes);
  return next_->staged.sums;
}

void Swapper::make_ready(PendingVersion next, const Json& notes) {
  const std::shared_ptr<WeightBuffer>& buffer = next.staged.buffer;
  if (loader_) loader_->stage(slots_.manifest(), buffer, !next.adopted, notes);
  if (mode_ == SwapMode::kFlip && !buffer->tensors)
    buffer->tensors = slots_.hooks().prepare(*buffer);
  next_ = std::move(next);
}

// Steps:
// 1. Find the base: the slots, or the version that a loader last got.
// 2. Receive the delta. A compact delta is held as edits, which the commit applies to the slots.
//    Otherwise the whole version is rebuilt in a second copy. With no usable base, the delta is
//    received and discarded.
// 3. Hash the result, and stage it only if it matches the digests.
std::optional<std::vector<DigestSum>> Swapper::stage_delta(const Session& session,
                                                           const IncomingVersion& incoming,
                                                           Deadline deadline) {
  const Manifest& slots = slots_.manifest();
  const bool edits =
      incoming.kind == IncomingVersion::kCompactDelta && mode_ != SwapMode::kFlip && !loader_;
  if (mode_ == SwapMode::kInPlace && !edits) throw Error("the engine cannot take such a delta");
  drop_staged_and_previous();
  const std::optional<WeightBuffer> loaded = loader_ ? loader_->last_loaded(slots) : std::nullopt;
  const Slots::Held held = slots_.locate_held();
  std::vector<TensorView> base = loaded ? loaded->views(slots) : held.views;
  if (edits) slots_overlap_ = !overlaps_among(base).empty();
  const bool declines =
      (loader_ && !loaded) || (edits && slots_overlap_) || slots_.first_offloaded(base) != nullptr;

  std::unique_ptr<Staging> staging;
  if (edits || declines) {
    staging = slots_.begin_edits(session.leaders, std::move(base));
  } else {
    Staging::Destinations to = spare_destinations();
    to.base = std::move(base);
    staging = slots_.begin_staging(session.leaders, std::move(to));
  }
  session.data_receiver->receive(incoming.version.sequence, *staging, deadline);
  if (declines) return std::nullopt;
  const Staged staged = staging->verify(std::vector<std::string>(slots.size()));
  if (first_wrong(slots, staged.sums, incoming.digests) == nullptr)
    make_ready({.version = incoming.version, .staged = staged}, incoming.notes);
  return staged.sums;
}

std::vector<DigestSum> Swapper::restage_previous(const Version& version) {
  if (undo_) {
    next_ = {.version = version, .staged = {.sums = slots_.sums_after(*undo_), .edits = undo_}};
    return next_->staged.sums;
  }
  if (!previous_) throw Error("the engine no longer holds the previous version");
  const Manifest& slots = slots_.manifest();
  locate();
  // The previous version is in a trainer's snapshot, which the trainer may overwrite. Copy it.
  if (previous_->file) {
    const std::shared_ptr<WeightBuffer> own = WeightBuffer::allocate(slots, slots_.allocator(true));
    for (size_t i = 0; i < slots.size(); ++i) {
      std::memcpy(own->memory->data() + own->offsets[i],
                  previous_->memory->data() + previous_->offsets[i], slots[i].bytes());
    }
    previous_ = own;
    note_previous({});
  }
  spare_ = previous_;
  if (!spare_->tensors) spare_->tensors = slots_.hooks().prepare(*spare_);
  const std::vector<TensorView> views = spare_->views(slots);
  next_ = {.version = version,
           .staged = {whole_slot_ranges(views), spare_->memory, spare_, slots_.sums_of(views)}};
  return next_->staged.sums;
}

void Swapper::note_previous(AdoptedSnapshot adopted) {
  const std::lock_guard lock(previous_mutex_);
  previous_adopted_ = std::move(adopted);
}

bool Swapper::is_previous_overwritten() const {
  const std::lock_guard lock(previous_mutex_);
  const std::shared_ptr<const Fd> file = previous_adopted_.file.lock();
  return file && generation_of(*file) != previous_adopted_.generation;
}

// Returns where an update in place receives each slot. A slot that is strided, or not on the
// engine's device, goes to a spare buffer that has space for such slots only.
Staging::Destinations Swapper::in_place_destinations(const std::vector<TensorView>& views) {
  Staging::Destinations to{views};
  std::vector<size_t> positions;
  Manifest buffered;
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].is_contiguous() && views[i].device == slots_.device()) continue;
    positions.push_back(i);
    buffered.push_back(slots_.manifest()[i]);
  }
  if (buffered.empty()) return to;
  if (std::exchange(buffered_slots_, positions) != positions) spare_.reset();
  if (!spare_) spare_ = WeightBuffer::allocate(buffered, slots_.allocator(false));
  to.buffer = spare_;
  const std::vector<TensorView> places = spare_->views(buffered);
  for (size_t i = 0; i < positions.size(); ++i) to.views[positions[i]] = places[i];
  return to;
}

void Swapper::stage_in_place(const Session& session, const IncomingVersion& incoming,
                             Deadline deadline) {
  if (!pause_) throw Error("the update was called off");
  drop_staged_and_previous();
  const std::unique_ptr<Staging> staging =
      slots_.begin_staging(session.leaders, in_place_destinations(pause_->views));
  try {
    receive_all(session, incoming.version.sequence, incoming.rounds, *staging, deadline);
  } catch (const std::exception&) {
    may_have_written_ |= staging->has_written();
    throw;
  }
  may_have_written_ |= staging->has_written();
  next_ = {.version = incoming.version, .staged = staging->verify(incoming.digests)};
  gate_.invalidate_at(incoming.commit_due);
}

int64_t Swapper::pause(std::optional<int64_t> pins, InFlight in_flight, Deadline deadline) {
  pause_.reset();
  const int64_t taken = gate_.close(pins, deadline);
  if (taken > pins.value_or(taken)) return taken;
  const Clock::time_point asked = Clock::now();
  if (loader_) loader_->pause(in_flight, deadline);
  PauseState pause{in_flight == InFlight::kFinish ? Clock::now() : asked,
                   mode_ == SwapMode::kFlip ? std::vector<TensorView>() : locate()};
  if (next_ && !next_->staging) require_writable(pause.views, next_->staged);
  slots_.await_queued_work(deadline);
  if (next_ && next_->staged.edits) slots_.require_same_outcome(pause.views, next_->staged);
  pause_ = std::move(pause);
  return taken;
}

bool Swapper::flip(PauseState& pause, const Staged& staged) {
  pause.outgoing = slots_.hooks().flip(*staged.buffer);
  if (pause.outgoing) {
    std::swap(serving_, spare_);
    previous_ = std::exchange(latest_, staged.buffer);
    const std::shared_ptr<const Fd>& file = staged.buffer->file;
    note_previous(std::exchange(
        latest_adopted_, file ? AdoptedSnapshot{file, generation_of(*file)} : AdoptedSnapshot()));
    return true;
  }
  may_have_written_ = false;
  pause.views = locate();
  require_agreement(slots_.manifest(), pause.views,
                    [&](size_t i) { return staged.slot_ranges[i].data; });
  give_up_served_buffer();
  may_have_written_ = true;
  return false;
}

void Swapper::give_up_served_buffer() {
  if (latest_ && latest_->is_detached) {
    detach_memory(latest_->memory->data(), latest_->memory->size());
    *latest_->is_detached = true;
  }
  latest_.reset();
  latest_adopted_ = {};
  note_previous({});
  serving_.reset();
  previous_.reset();
}

Swapper::Committed Swapper::commit(const Version& version, Deadline deadline) {
  if (!pause_ || !next_ || next_->staging || next_->version.id() != version.id())
    throw Error("the update was called off");
  gate_.claim();
  // The version's memory moves into the pause state, so that it is freed after the pause.
  const PendingVersion& next = pause_->committed.emplace(*std::exchange(next_, std::nullopt));
  may_have_written_ = true;
  const bool has_flipped = mode_ == SwapMode::kFlip && flip(*pause_, next.staged);
  bool holds_memory = has_flipped;
  if (loader_) {
    holds_memory = loader_->load(version.step, deadline);
  } else if (!has_flipped) {
    slots_.write(pause_->views, next.staged);
    undo_ = next.staged.edits;
    if (slots_.hooks().after_write) slots_.hooks().after_write();
  }

  const std::shared_ptr<WeightBuffer>& buffer = next.staged.buffer;
  return {.serves_snapshot = holds_memory && next.adopted,
          .staged_on_host = buffer && buffer->memory->device() != slots_.device(),
          .holds_previous = has_flipped || undo_,
          .wants_full = slots_.first_offloaded(pause_->views) != nullptr || slots_overlap_ ||
                        (loader_ && next.adopted),
          .hook_failure = install(next.version)};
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

double Swapper::resume() {
  if (!pause_ || !pause_->committed) throw Error("the update was called off");
  gate_.claim();
  if (loader_) loader_->end();
  const PauseState pause = *std::exchange(pause_, std::nullopt);
  const double seconds = seconds_since(pause.start);
  may_have_written_ = false;
  gate_.open();
  if (pause.committed->adopted) spare_.reset();
  return seconds;
}

void Swapper::abort_update(const std::string& reason, bool invalidates) {
  std::exchange(may_have_written_, false) || invalidates ? gate_.invalidate(reason) : gate_.open();
  next_.reset();
  pause_.reset();
  try {
    if (loader_) loader_->end();
  } catch (const std::exception& error) {
    gate_.invalidate(cat("it could not resume (", error.what(), ")"));
  }
}

double Swapper::load_with(const Version& version, const std::function<void()>& load,
                          Deadline deadline) {
  gate_.close(std::nullopt, deadline);
  const Clock::time_point start = Clock::now();
  try {
    load();
  } catch (const std::exception& error) {
    gate_.invalidate(cat("its loader failed (", error.what(), ")"));
    throw restated(error, "its loader failed, and it serves nothing until the next version: ");
  }
  const std::string failure = install(version);
  gate_.open();
  if (!failure.empty()) throw Error(failure);
  return seconds_since(start);
}

void Swapper::release() {
  undo_.reset();
  previous_.reset();
  spare_.reset();
  slots_.release();
  if (loader_) loader_->release();
}

}  // namespace weightsync::server_side
