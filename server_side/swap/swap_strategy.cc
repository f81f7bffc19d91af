#include "server_side/swap/swap_strategy.h"

#include <array>

#include "server_side/memory/overlap.h"

namespace weightsync::server_side {
namespace {

// In the order of the enum.
constexpr std::array<std::string_view, 3> kModes{"flip", "copy", "in_place"};

}  // namespace

std::string_view name_of(SwapMode mode) {
  return kModes[static_cast<size_t>(mode)];
}

SwapMode swap_mode_named(std::string_view name) {
  return enum_named<SwapMode>(kModes, name, "the swap mode");
}

std::unique_ptr<SwapStrategy> make_swap_strategy(Slots& slots, SwapMode mode) {
  if (slots.hooks().loader) {
    if (mode != SwapMode::kCopy) throw Error("a loader has no swap mode but copy");
    return make_loader_swap(slots);
  }
  auto strategy = mode == SwapMode::kFlip      ? make_flip_swap(slots)
                  : mode == SwapMode::kInPlace ? make_in_place_swap(slots)
                                               : std::make_unique<SwapStrategy>(slots);
  if (strategy->stages_in_pause() || slots.device().is_gpu()) strategy->locate();
  return strategy;
}

SharedViews SwapStrategy::locate() const {
  SharedViews views = slots_.locate();
  if (slots_.device().is_gpu()) require_apart(slots_.manifest(), *views, kOverlapAdvice);
  return views;
}

Staging::Targets SwapStrategy::destinations(const std::vector<TensorView>& /*views*/) {
  if (!spare_) spare_ = WeightBuffer::allocate(slots_.manifest(), slots_.allocator(false));
  return {spare_->views(slots_.manifest()), spare_};
}

// Overlap can be legitimate: PEFT ties an adapter on the head to the transpose of the adapter on
// the embeddings.
void SwapStrategy::require_writable(const SlotViews& views, const Staged& staged) const {
  require_agreement(slots_.manifest(), views, [&](size_t i) { return staged.slot_ranges[i].data; });
}

SwapResult SwapStrategy::commit(PendingVersion& next, const SlotViews& views,
                                Deadline /*deadline*/) {
  slots_.write(views, next.staged);
  undo_ = next.staged.edits;
  if (slots_.hooks().after_write) slots_.hooks().after_write();
  return {.holds_previous = undo_ != nullptr,
          .wants_full = slots_.first_offloaded(views) != nullptr};
}

Staged SwapStrategy::restage_previous() {
  if (!undo_) throw Error("the engine no longer holds the previous version");
  return slots_.restage(undo_);
}

void SwapStrategy::release() {
  drop_previous();
  drop_spare();
  slots_.release();
}

}  // namespace weightsync::server_side
