// Staging for an engine on the CPU.
#include <cstring>

#include "server_side/staging/host_edits.h"
#include "server_side/staging/shared_check.h"
#include "server_side/staging/staging.h"

namespace weightsync::server_side {
namespace {

class HostStaging final : public Staging {
 public:
  HostStaging(const Manifest& slots, std::span<const RegionMap> region_maps,
              std::vector<size_t> leaders, Targets to)
      : Staging(slots, std::move(leaders), std::move(to)),
        region_maps_(region_maps),
        sums_(slots.size()),
        mapped_offsets_(slots.size()) {}

  bool adopt(const Chunk& chunk, const std::shared_ptr<MappedSnapshot>& mapped) override {
    if (!adopts()) return false;
    received().record(chunk);
    const TensorInfo& slot = slots()[chunk.slot];
    const int64_t offset = chunk.at - chunk.offset;
    const std::lock_guard lock(mutex_);
    if (offset < 0 || offset % kAlignment != 0 || slot.bytes() > mapped->pages->size() - offset ||
        (mapped_ && mapped_ != mapped)) {
      throw Error(cat(slot.name(), " does not lie whole in one snapshot"));
    }
    mapped_ = mapped;
    mapped_offsets_[chunk.slot] = offset;
    return true;
  }

  std::byte* reserve(const Chunk& chunk) override { return destination_of(chunk); }

  // Hashes each chunk as it lands, while it is still in cache. This is as good as hashing the
  // destination afterwards, because a version in which any byte was written twice is refused.
  void mark_written(const Chunk& chunk) override {
    const TensorView& view = destinations()[chunk.slot];
    const int64_t size = size_of(view.dtype);
    const DigestSum sum = region_maps_[chunk.slot].sum(view.data + chunk.offset, view.dtype,
                                                       chunk.offset / size, chunk.size / size);
    const std::lock_guard lock(mutex_);
    sums_[chunk.slot] += sum;
  }

  bool work_ahead() override {
    const std::optional<Edit> edit = edits().take_one();
    if (!edit) return false;
    const DigestSum sum =
        HostEdits(slots(), region_maps_, {}).rebuild(*edit, base(), destinations());
    const std::lock_guard lock(mutex_);
    sums_[edit->slot] += sum;
    return true;
  }

 protected:
  void complete(Staged& staged) override {
    if (adopts()) {
      // An engine reads all of a new mapping itself, or its page faults would fall into the pause.
      if (mapped_ && !mapped_->attachment) mapped_->check_table = Fd();
      const std::shared_ptr<WeightBuffer> buffer = adopted_buffer();
      // The table is used once, so that a second check after `recover` relies on no other engine.
      const Fd table = mapped_ ? std::exchange(mapped_->check_table, Fd()) : Fd();
      staged = {buffer->slot_ranges(slots()), buffer->memory, buffer,
                sum_snapshot(slots(), *buffer, table)};
      return;
    }
    const std::vector<DigestSum> rebuilt =
        HostEdits(slots(), region_maps_, edits().take()).rebuild(base(), destinations());
    for (size_t i = 0; i < sums_.size(); ++i) sums_[i] += rebuilt[i];
    for (const ElementRange& follower : followers()) {
      const int64_t size = slots()[follower.tensor].bytes();
      std::memcpy(destinations()[follower.tensor].data, follower.data, size);
      mark_written({.slot = follower.tensor, .size = size});
    }
    staged.sums = sums_;
  }

  // The engine may have written to these copy-on-write pages while it served them. Discard those
  // writes, and hash again.
  bool recover(Staged& staged) override {
    if (adopts()) staged.buffer->memory->forget_writes();
    return adopts();
  }

 private:
  std::shared_ptr<WeightBuffer> adopted_buffer() {
    if (!mapped_) return WeightBuffer::allocate(slots());  // every slot is empty
    auto buffer = std::static_pointer_cast<WeightBuffer>(mapped_->attachment);
    if (!buffer || buffer->offsets != mapped_offsets_)
      mapped_->attachment = buffer = std::make_shared<WeightBuffer>(WeightBuffer{
          mapped_->pages, mapped_offsets_, nullptr, mapped_->file, mapped_->is_detached});
    return buffer;
  }

  std::span<const RegionMap> region_maps_;
  std::mutex mutex_;
  std::vector<DigestSum> sums_;
  std::shared_ptr<MappedSnapshot> mapped_;
  std::vector<int64_t> mapped_offsets_;
};

}  // namespace

std::unique_ptr<Staging> stage_on_host(const Manifest& slots,
                                       std::span<const RegionMap> region_maps,
                                       std::vector<size_t> leaders, Staging::Targets to) {
  return std::make_unique<HostStaging>(slots, region_maps, std::move(leaders), std::move(to));
}

}  // namespace weightsync::server_side
