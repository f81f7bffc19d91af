// The swap of an engine that has a Loader, which copies a staged version during the pause. For a
// loader on the CPU, the version is in memory that other processes can map, or is left in the
// sender's snapshot. For one on a GPU, it is in a buffer on that GPU, or in pinned host memory.
#include "server_side/swap/swap_strategy.h"
#include "sync/gpu/memory.h"

namespace weightsync::server_side {
namespace {

class LoaderSwap final : public SwapStrategy {
 public:
  explicit LoaderSwap(Slots& slots) : SwapStrategy(slots), loader_(*slots.hooks().loader) {}

  bool may_adopt() const override { return !loader_.allocate_buffer && !is_on_gpu(); }
  bool applies_edits() const override { return false; }

  // The base is the version that was last loaded, if it is still in one of our own buffers. That
  // buffer may count as free.
  std::optional<Slots::HeldViews> delta_base() const override {
    const Manifest& manifest = slots().manifest();
    const WeightBuffer buffer{loaded_.memory.lock(), loaded_.offsets};
    if (!buffer.memory || buffer.offsets.size() != manifest.size()) return std::nullopt;
    for (size_t i = 0; i < manifest.size(); ++i) {
      if (manifest[i].bytes() > buffer.memory->size() - buffer.offsets[i]) return std::nullopt;
    }
    return Slots::HeldViews{share_views(buffer.views(manifest)), {buffer.memory}};
  }

  Staging::Targets destinations(const std::vector<TensorView>& /*views*/) override {
    const std::shared_ptr<WeightBuffer> buffer = free_buffer(slots().manifest());
    return {buffer->views(slots().manifest()), buffer};
  }

  const Memory* memory_for_next() const override {
    const auto found = std::ranges::find_if(buffers_, is_free);
    return found != buffers_.end() ? (*found)->memory.get() : loader_.reserved.get();
  }

  void prepare(const PendingVersion& next, const IncomingVersion& incoming) override {
    const std::shared_ptr<WeightBuffer>& buffer = next.staged.buffer;
    staged_ = next.is_adopted ? BufferRef() : BufferRef{buffer->memory, buffer->offsets};
    const auto token = std::make_shared<std::shared_ptr<WeightBuffer>>(buffer);
    loader_reference_ = token;
    loader_.stage(slots().manifest(),
                  {{token, buffer->memory.get()}, buffer->offsets, nullptr, buffer->file},
                  incoming);
  }

  SwapResult commit(PendingVersion& next, const SlotViews& /*views*/, Deadline deadline) override {
    loaded_ = std::exchange(staged_, {});
    loader_.load(next.version.step, deadline);
    slots().await_queued_work(deadline);
    const bool is_pinned = next.staged.buffer->memory->device() != slots().device();
    return {.serves_snapshot = next.is_adopted && !loader_reference_.expired(),
            .wants_full = next.is_adopted || is_pinned};
  }

  void release() override { std::erase_if(buffers_, is_free); }

 private:
  struct BufferRef {
    std::weak_ptr<Memory> memory;
    std::vector<int64_t> offsets;
  };

  bool is_on_gpu() const { return slots().device().is_gpu(); }
  static bool is_free(const std::shared_ptr<WeightBuffer>& buffer) {
    return buffer.use_count() == 1;
  }

  std::shared_ptr<Memory> memory_for_gpu(int64_t size) const {
    if (loader_.may_take_free_memory) return slots().allocator(true)(size);
    const bool is_taken = std::ranges::count(buffers_, loader_.reserved, &WeightBuffer::memory) > 0;
    if (loader_.reserved && loader_.reserved->size() >= size && !is_taken) return loader_.reserved;
    return gpu::pinned(slots().device().index, size);
  }

  std::shared_ptr<WeightBuffer> free_buffer(const Manifest& manifest) {
    if (loader_.allocate_buffer) return loader_.allocate_buffer(manifest);
    if (loader_.before_staging) loader_.before_staging();
    const std::vector<int64_t> offsets = WeightBuffer::offsets_of(manifest);
    const int64_t size = offsets.back() + kAlignment;
    for (const std::shared_ptr<WeightBuffer>& buffer : buffers_) {
      const bool fits = buffer->memory == loader_.reserved ? buffer->memory->size() >= size
                                                           : buffer->memory->size() == size;
      if (!is_free(buffer) || !fits) continue;
      buffer->offsets.assign(offsets.begin(), offsets.end() - 1);
      return buffer;
    }
    release();
    if (is_on_gpu()) {
      return buffers_.emplace_back(
          WeightBuffer::allocate(manifest, [&](int64_t /*size*/) { return memory_for_gpu(size); }));
    }
    const auto file = std::make_shared<Fd>(create_memory_file(size));
    buffers_.push_back(
        WeightBuffer::allocate(manifest, [&](int64_t /*size*/) { return Mapping::shared(*file); }));
    buffers_.back()->file = file;
    return buffers_.back();
  }

  const Loader& loader_;
  BufferRef staged_;
  BufferRef loaded_;
  std::vector<std::shared_ptr<WeightBuffer>> buffers_;
  std::weak_ptr<const void> loader_reference_;  // expires when the loader drops the staged memory
};

}  // namespace

std::unique_ptr<SwapStrategy> make_loader_swap(Slots& slots) {
  return std::make_unique<LoaderSwap>(slots);
}

}  // namespace weightsync::server_side
