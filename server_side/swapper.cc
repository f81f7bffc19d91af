#include "server_side/swapper.h"

#include <array>

namespace weightsync::server_side {
namespace {

// In the order of the enum.
constexpr std::array<std::string_view, 3> kModes{"flip", "copy", "in_place"};

// Two slots with one source cannot both be served from its pages: that would tie them.
bool is_one_to_one(const std::vector<size_t>& leaders) {
  for (size_t i = 0; i < leaders.size(); ++i) {
    if (leaders[i] != i) return false;
  }
  return true;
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
  if (mode_ == SwapMode::kFlip && slots_.device().is_gpu()) locate();
}

std::vector<TensorView> Swapper::locate() const {
  std::vector<TensorView> views = slots_.locate();
  for (size_t i = 0; mode_ == SwapMode::kFlip && i < views.size(); ++i) {
    if (views[i].device == slots_.device()) continue;
    throw Error(cat("a flip would move ", slots_.manifest()[i].name(), " from the CPU to ",
                    slots_.device().name(), ". Use the swap mode copy"));
  }
  return views;
}

void Swapper::receive(const Session& session, uint64_t sequence, Deadline deadline) {
  if (mode_ == SwapMode::kInPlace) throw Error("an update in place needs its digests first");
  discard();
  locate();
  const bool flips = mode_ == SwapMode::kFlip;
  // On a GPU, nothing would keep the engine's writes out of the trainer's snapshot.
  const bool adopts = session.inlet->lends() && is_one_to_one(session.leaders) &&
                      !(flips && slots_.device().is_gpu());
  Staging::Destinations to;
  if (adopts) {
    spare_.reset();
  } else {
    if (!spare_) spare_ = Area::allocate(slots_.manifest(), slots_.allocator(flips));
    to = {spare_->views(slots_.manifest()), spare_};
  }
  std::unique_ptr<Staging> staging = slots_.begin_staging(session.leaders, std::move(to));
  session.inlet->receive(sequence, *staging, deadline);
  next_ = {.version = {.incarnation = session.incarnation, .sequence = sequence},
           .staging = std::move(staging),
           .adopted = adopts};
}

void Swapper::stage(const Session& session, const Version& version,
                    const std::vector<std::string>& digests, Deadline pins_by, Deadline deadline) {
  if (mode_ == SwapMode::kInPlace)
    return stage_in_place(session, version, digests, pins_by, deadline);
  if (!holds(session.incarnation, version.sequence) || staged() != nullptr)
    receive(session, version.sequence, deadline);
  Next next = *std::exchange(next_, std::nullopt);
  next.version = version;
  next.staged = std::exchange(next.staging, nullptr)->verify(digests);
  if (mode_ == SwapMode::kFlip && !next.staged.area->tensors)
    next.staged.area->tensors = slots_.host().prepare(*next.staged.area);
  next_ = std::move(next);
}

// A slot that is strided, or off the engine's device, arrives in an area of only such slots.
Staging::Destinations Swapper::places_within(const std::vector<TensorView>& views) {
  Staging::Destinations to{views};
  std::vector<size_t> positions;
  Manifest aside;
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].is_contiguous() && views[i].device == slots_.device()) continue;
    positions.push_back(i);
    aside.push_back(slots_.manifest()[i]);
  }
  if (aside.empty()) return to;
  if (std::exchange(aside_, positions) != positions) spare_.reset();
  if (!spare_) spare_ = Area::allocate(aside, slots_.allocator(false));
  to.area = spare_;
  const std::vector<TensorView> places = spare_->views(aside);
  for (size_t i = 0; i < positions.size(); ++i) to.views[positions[i]] = places[i];
  return to;
}

void Swapper::stage_in_place(const Session& session, const Version& version,
                             const std::vector<std::string>& digests, Deadline pins_by,
                             Deadline deadline) {
  discard();
  gate_.close(pins_by);
  Next next{.version = version, .paused_at = Clock::now()};
  std::unique_ptr<Staging> staging;
  try {
    slots_.await_queued_work(pins_by);
    staging = slots_.begin_staging(session.leaders, places_within(locate()));
    session.inlet->receive(version.sequence, *staging, deadline);
    next.staged = staging->verify(digests);
  } catch (const std::exception& error) {
    if (staging && staging->has_written()) {
      gate_.spoil(cat("an update in place failed (", error.what(), ")"));
    } else {
      gate_.open();
    }
    throw;
  }
  gate_.spoil_at(deadline);
  next_ = std::move(next);
}

Swapper::Committed Swapper::commit(Deadline pins_by, const std::function<void()>& confirm) {
  if (staged() == nullptr) throw Error("no version is staged");
  Next next = *std::exchange(next_, std::nullopt);
  bool touched = mode_ == SwapMode::kInPlace;
  if (!touched) {
    gate_.close(pins_by);
    next.paused_at = Clock::now();
  }
  std::shared_ptr<void> outgoing;
  try {
    const std::vector<TensorView> views =
        mode_ == SwapMode::kFlip ? std::vector<TensorView>() : locate();
    if (!touched) slots_.await_queued_work(pins_by);
    confirm();
    touched = true;
    if (mode_ == SwapMode::kFlip) {
      outgoing = slots_.host().flip(*next.staged.area);
    } else {
      slots_.write(views, next.staged);
    }
  } catch (const std::exception& error) {
    if (touched) {
      gate_.spoil(cat("a swap failed (", error.what(), ")"));
    } else {
      gate_.open();
    }
    throw;
  }
  gate_.install(next.version);

  const std::shared_ptr<Area>& area = next.staged.area;
  Committed committed{.serves_snapshot = mode_ == SwapMode::kFlip && next.adopted,
                      .staged_on_host = area && area->memory->device() != slots_.device()};
  try {
    if (slots_.host().on_commit) slots_.host().on_commit(next.version);
  } catch (const std::exception& error) {
    committed.hook_failure = cat("on_commit failed after the swap: ", error.what());
  }
  committed.pause_seconds = seconds_since(next.paused_at);
  gate_.open();
  if (mode_ == SwapMode::kFlip) {
    std::swap(serving_, spare_);
    if (next.adopted) spare_.reset();
  }
  return committed;
}

void Swapper::discard() {
  if (next_ && mode_ == SwapMode::kInPlace) gate_.spoil("an update in place was called off");
  next_.reset();
}

bool Swapper::holds(const std::string& incarnation, uint64_t sequence) const {
  return next_ && next_->version.incarnation == incarnation && next_->version.sequence == sequence;
}

}  // namespace weightsync::server_side
