// The swap mode `flip`: a version is staged in a second buffer, or left in the sender's snapshot,
// and the model is pointed at that memory. The memory that it leaves is kept for a rollback. If a
// GPU has no room for the second buffer, the version is staged on the host and copied in instead.
#include <cstring>
#include <mutex>

#include "server_side/memory/file_backed.h"
#include "server_side/swap/swap_strategy.h"
#include "sync/transport/snapshot_generation.h"

namespace weightsync::server_side {
namespace {

class FlipSwap final : public SwapStrategy {
 public:
  using SwapStrategy::SwapStrategy;

  void require_can_keep(const std::vector<size_t>& kept) const override {
    if (!kept.empty())
      throw Error("a flip moves every tensor. To keep some, use the swap mode copy or in_place");
  }

  SharedViews locate() const override {
    SharedViews views = slots().locate();
    for (size_t i = 0; i < views->size(); ++i) {
      if ((*views)[i].device == slots().device()) continue;
      throw Error(cat("a flip would move ", slots().manifest()[i].name(), " from the CPU to ",
                      slots().device().name(), ". Use the swap mode copy"));
    }
    return views;
  }

  // On a GPU, nothing would keep the engine's writes out of the sender's snapshot.
  bool may_adopt() const override { return !slots().device().is_gpu(); }
  bool applies_edits() const override { return false; }

  Staging::Targets destinations(const std::vector<TensorView>& views) override {
    if (!spare()) spare() = allocate();
    return SwapStrategy::destinations(views);
  }

  // A flip writes no slot.
  void require_writable(const SlotViews& /*views*/, const Staged& /*staged*/) const override {}
  SharedViews slots_to_write() const override { return share_views({}); }

  void prepare(const PendingVersion& next, const IncomingVersion& /*incoming*/) override {
    WeightBuffer& buffer = *next.staged.buffer;
    if (!is_off_device(buffer)) return build_tensors(buffer);
    require_apart(slots().manifest(), *locate());
    if (slots().hooks().require_unshared) slots().hooks().require_unshared();
  }

  SwapResult commit(PendingVersion& next, const SlotViews& /*views*/, Deadline deadline) override {
    const std::shared_ptr<WeightBuffer>& buffer = next.staged.buffer;
    if (!is_off_device(*buffer)) next.replaced = slots().hooks().flip(*buffer);
    // The hook returns null to ask for a copy, if something has a view of a weight.
    if (!next.replaced) {
      const SharedViews views = locate();
      SwapStrategy::require_writable(*views, next.staged);
      give_up_served_buffer();
      return SwapStrategy::commit(next, *views, deadline);
    }
    std::swap(serving_, spare());
    previous_ = std::exchange(latest_, buffer);
    const std::shared_ptr<const Fd>& file = buffer->file;
    note_previous(std::exchange(
        latest_adopted_, file ? AdoptedSnapshot{file, generation_of(*file)} : AdoptedSnapshot()));
    return {.serves_snapshot = next.is_adopted, .holds_previous = true};
  }

  Staged restage_previous() override {
    if (!previous_) return SwapStrategy::restage_previous();
    const Manifest& manifest = slots().manifest();
    locate();
    if (previous_->file) {  // it is a sender's snapshot, which the sender may overwrite
      const std::shared_ptr<WeightBuffer> own = allocate();
      for (size_t i = 0; i < manifest.size(); ++i) {
        std::memcpy(own->memory->data() + own->offsets[i],
                    previous_->memory->data() + previous_->offsets[i], manifest[i].bytes());
      }
      previous_ = own;
      note_previous({});
    }
    spare() = previous_;
    build_tensors(*previous_);
    const std::vector<TensorView> views = previous_->views(manifest);
    return {whole_slot_ranges(views), previous_->memory, previous_, slots().sums_of(views)};
  }

  bool is_previous_overwritten() const override {
    const std::lock_guard lock(previous_mutex_);
    const std::shared_ptr<const Fd> file = previous_adopted_.file.lock();
    return file && generation_of(*file) != previous_adopted_.generation;
  }

  void drop_previous() override { previous_.reset(); }

 private:
  // A sender's snapshot, as it was when the model was flipped to it.
  struct AdoptedSnapshot {
    std::weak_ptr<const Fd> file;
    std::chrono::nanoseconds generation{};
  };

  std::shared_ptr<WeightBuffer> allocate() const {
    return WeightBuffer::allocate(slots().manifest(), slots().allocator(true));
  }

  bool is_off_device(const WeightBuffer& buffer) const {
    return buffer.memory->device() != slots().device();
  }

  void build_tensors(WeightBuffer& buffer) const {
    if (!buffer.tensors) buffer.tensors = slots().hooks().prepare(buffer);
  }

  void note_previous(AdoptedSnapshot adopted) {
    const std::lock_guard lock(previous_mutex_);
    previous_adopted_ = std::move(adopted);
  }

  // Leaves the buffer that the model is in to the model for good, so that nothing else writes it.
  void give_up_served_buffer() {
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

  std::shared_ptr<WeightBuffer> serving_;  // our own buffer that the model points at, if any
  // The targets of the last two flips. Each is `serving_`, the spare, or a sender's snapshot.
  std::shared_ptr<WeightBuffer> latest_;
  std::shared_ptr<WeightBuffer> previous_;
  AdoptedSnapshot latest_adopted_;
  mutable std::mutex previous_mutex_;
  AdoptedSnapshot previous_adopted_;  // guarded by `previous_mutex_`
};

}  // namespace

std::unique_ptr<SwapStrategy> make_flip_swap(Slots& slots) {
  if (!slots.hooks().flip || !slots.are_whole())
    throw Error("a flip cannot move slots or slices. Use the swap mode copy or in_place");
  return std::make_unique<FlipSwap>(slots);
}

}  // namespace weightsync::server_side
