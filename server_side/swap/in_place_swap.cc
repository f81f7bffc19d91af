// The swap mode `in_place`: a full version is received straight into the slots, with the engine
// paused. A compact delta is handled as in the mode `copy`.
#include "server_side/memory/overlap.h"
#include "server_side/swap/swap_strategy.h"

namespace weightsync::server_side {
namespace {

class InPlaceSwap final : public SwapStrategy {
 public:
  using SwapStrategy::SwapStrategy;

  bool stages_in_pause() const override { return true; }

  SharedViews locate() const override {
    SharedViews views = slots().locate();
    require_apart(slots().manifest(), *views, kOverlapAdvice);
    return views;
  }

  // `locate` has refused all overlap.
  void require_writable(const SlotViews& /*views*/, const Staged& /*staged*/) const override {}

  // A slot that is strided, or not on the engine's device, goes to a spare buffer that has space
  // for such slots only.
  Staging::Targets destinations(const std::vector<TensorView>& views) override {
    Staging::Targets to{views};
    std::vector<size_t> positions;
    Manifest buffered;
    for (size_t i = 0; i < views.size(); ++i) {
      if (views[i].is_contiguous() && views[i].device == slots().device()) continue;
      positions.push_back(i);
      buffered.push_back(slots().manifest()[i]);
    }
    if (buffered.empty()) return to;
    if (std::exchange(buffered_slots_, positions) != positions) drop_spare();
    if (!spare()) spare() = WeightBuffer::allocate(buffered, slots().allocator(false));
    to.buffer = spare();
    const std::vector<TensorView> places = spare()->views(buffered);
    for (size_t i = 0; i < positions.size(); ++i) to.views[positions[i]] = places[i];
    return to;
  }

 private:
  std::vector<size_t> buffered_slots_;  // the slots that the spare buffer has space for
};

}  // namespace

std::unique_ptr<SwapStrategy> make_in_place_swap(Slots& slots) {
  return std::make_unique<InPlaceSwap>(slots);
}

}  // namespace weightsync::server_side
