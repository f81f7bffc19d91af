#include "server_side/swapper.h"

#include <array>

#include "kernels/cpu/parallel.h"
#include "server_side/staging.h"

namespace weightsync {
namespace {

// In the order of the enum.
constexpr std::array<std::string_view, 3> kModes{"flip", "copy", "in_place"};

// Skips each slot whose source is the slot itself.
void copy_into(const std::vector<TensorView>& slots, const std::vector<TensorView>& sources) {
  const std::vector<Stretch> stretches = stretches_of(slots);
  cpu::parallel_for(cpu::thread_share(), std::ssize(stretches), [&](int64_t i) {
    const auto [tensor, first, count] = stretches[i];
    const TensorView& source = sources[tensor];
    if (source.data != slots[tensor].data)
      slots[tensor].write(first, count, source.data + first * size_of(source.dtype));
  });
}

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

std::vector<TensorView> locate_slots(const Host& host, const Manifest& slots) {
  std::vector<TensorView> views = host.locate();
  if (views.size() != slots.size())
    throw Error("the engine's model has gained or lost tensors; create its Receiver again");
  for (size_t i = 0; i < slots.size(); ++i) {
    require_usable(views[i], slots[i].name());
    if (views[i].shape != slots[i].shape || views[i].dtype != slots[i].dtype) {
      throw Error(cat(slots[i].name(),
                      " has changed shape or dtype in the engine; create its Receiver again"));
    }
  }
  return views;
}

void Swapper::stage(const Session& session, const Version& version,
                    const std::vector<std::string>& digests, Deadline pins_by, Deadline deadline) {
  discard();
  Staged staged{version};
  if (mode_ == SwapMode::kInPlace) {
    stage_in_place(session, staged, digests, pins_by, deadline);
  } else {
    stage_aside(session, staged, digests, deadline);
  }
  staged_ = std::move(staged);
}

void Swapper::stage_aside(const Session& session, Staged& staged,
                          const std::vector<std::string>& digests, Deadline deadline) {
  locate_slots(host_, slots_);
  staged.adopted = session.transport.shares_snapshot && is_one_to_one(session.leaders);
  if (staged.adopted) {
    spare_.reset();
  } else if (!spare_) {
    spare_ = Area::allocate(slots_);
  }
  Staging staging(slots_, session.leaders,
                  staged.adopted ? std::vector<TensorView>() : spare_->views(slots_));
  session.inlet->receive(staged.version.sequence, staging, deadline);
  staging.verify(digests);
  staged.area = staged.adopted ? staging.adopted() : spare_;
  if (mode_ == SwapMode::kCopy) {
    staged.views = staged.area->views(slots_);
  } else if (!staged.area->tensors) {
    staged.area->tensors = host_.prepare(*staged.area);
  }
}

void Swapper::stage_in_place(const Session& session, Staged& staged,
                             const std::vector<std::string>& digests, Deadline pins_by,
                             Deadline deadline) {
  gate_.close(pins_by);
  staged.paused_at = Clock::now();
  std::optional<Staging> staging;
  try {
    staged.views = locate_slots(host_, slots_);
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (staged.views[i].is_contiguous()) continue;
      // A strided slot arrives in an area, of which only the pages touched take memory.
      if (!spare_) spare_ = Area::allocate(slots_);
      staged.views[i] = TensorView::contiguous(spare_->memory->data() + spare_->offsets[i],
                                               slots_[i].dtype, slots_[i].shape);
    }
    staging.emplace(slots_, session.leaders, staged.views);
    session.inlet->receive(staged.version.sequence, *staging, deadline);
    staging->verify(digests);
  } catch (const std::exception& error) {
    if (staging && staging->has_written()) {
      gate_.spoil(cat("an update in place failed (", error.what(), ")"));
    } else {
      gate_.open();
    }
    throw;
  }
  gate_.spoil_at(deadline);
}

Swapper::Committed Swapper::commit(Deadline pins_by, const std::function<void()>& confirm) {
  if (!staged_) throw Error("no version is staged");
  Staged staged = *std::exchange(staged_, std::nullopt);
  bool touched = mode_ == SwapMode::kInPlace;
  if (!touched) {
    gate_.close(pins_by);
    staged.paused_at = Clock::now();
  }
  std::shared_ptr<void> outgoing;
  try {
    confirm();
    if (mode_ == SwapMode::kFlip) {
      touched = true;
      outgoing = host_.flip(*staged.area);
    } else {
      const std::vector<TensorView> slots = locate_slots(host_, slots_);
      touched = true;
      copy_into(slots, staged.views);
    }
  } catch (const std::exception& error) {
    if (touched) {
      gate_.spoil(cat("a swap failed (", error.what(), ")"));
    } else {
      gate_.open();
    }
    throw;
  }
  gate_.install(staged.version);

  Committed committed{.serves_snapshot = mode_ == SwapMode::kFlip && staged.adopted};
  try {
    if (host_.on_commit) host_.on_commit(staged.version);
  } catch (const std::exception& error) {
    committed.hook_failure = cat("on_commit failed after the swap: ", error.what());
  }
  committed.pause_seconds = seconds_since(staged.paused_at);
  gate_.open();
  if (mode_ == SwapMode::kFlip) {
    std::swap(serving_, spare_);
    if (staged.adopted) spare_.reset();
  }
  return committed;
}

void Swapper::discard() {
  if (staged_ && mode_ == SwapMode::kInPlace) gate_.spoil("an update in place was called off");
  staged_.reset();
}

}  // namespace weightsync
