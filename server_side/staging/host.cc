#include <cstring>

#include "server_side/staging/host_edits.h"
#include "server_side/staging/staging.h"

namespace weightsync::server_side {
namespace {

class HostStaging final : public Staging {
 public:
  HostStaging(const Manifest& slots, std::span<const Cut> cuts, std::vector<size_t> leaders,
              Destinations to)
      : Staging(slots, std::move(leaders), std::move(to)),
        cuts_(cuts),
        sums_(slots.size()),
        loan_offsets_(slots.size()) {}

  bool adopt(const Chunk& chunk, const std::shared_ptr<Loan>& loan) override {
    if (!adopts()) return false;
    arrivals().record(chunk);
    const TensorInfo& slot = slots()[chunk.slot];
    const int64_t offset = chunk.at - chunk.offset;
    const std::lock_guard lock(mutex_);
    if (offset < 0 || offset % kAlignment != 0 || slot.bytes() > loan->pages->size() - offset ||
        (loan_ && loan_ != loan)) {
      throw Error(cat(slot.name(), " does not lie whole in one snapshot"));
    }
    loan_ = loan;
    loan_offsets_[chunk.slot] = offset;
    return true;
  }

  std::byte* claim(const Chunk& chunk) override { return destination_of(chunk); }

  // Hashing a chunk as it lands reads it from cache. It stands for hashing the destination
  // afterwards, because a version in which any byte was written twice is refused.
  void landed(const Chunk& chunk) override {
    const TensorView& view = destinations()[chunk.slot];
    const int64_t size = size_of(view.dtype);
    const DigestSum sum = cuts_[chunk.slot].sum(view.data + chunk.offset, view.dtype,
                                                chunk.offset / size, chunk.size / size);
    const std::lock_guard lock(mutex_);
    sums_[chunk.slot] += sum;
  }

  bool work_ahead() override {
    const std::optional<Edit> edit = edits().take_one();
    if (!edit) return false;
    const DigestSum sum = HostEdits(slots(), cuts_, {}).rebuild(*edit, base(), destinations());
    const std::lock_guard lock(mutex_);
    sums_[edit->slot] += sum;
    return true;
  }

 protected:
  void complete(Staged& staged) override {
    if (adopts()) {
      const std::shared_ptr<Area> area = adopted_area();
      const std::vector<TensorView> views = area->views(slots());
      staged = {whole_portions(views), area->memory, area, sum_tensors(views)};
      return;
    }
    const std::vector<DigestSum> rebuilt =
        HostEdits(slots(), cuts_, edits().take()).rebuild(base(), destinations());
    for (size_t i = 0; i < sums_.size(); ++i) sums_[i] += rebuilt[i];
    for (const Portion& follower : followers()) {
      const int64_t size = slots()[follower.slot].bytes();
      std::memcpy(destinations()[follower.slot].data, follower.data, size);
      landed({.slot = follower.slot, .size = size});
    }
    staged.sums = sums_;
  }

  // The engine may have written to these pages while it served them.
  bool recover(Staged& staged) override {
    if (adopts()) staged.area->memory->forget_writes();
    return adopts();
  }

 private:
  std::shared_ptr<Area> adopted_area() {
    if (!loan_) return Area::allocate(slots());  // every slot is empty
    auto area = std::static_pointer_cast<Area>(loan_->attachment);
    if (!area || area->offsets != loan_offsets_)
      loan_->attachment = area = std::make_shared<Area>(
          Area{loan_->pages, loan_offsets_, nullptr, loan_->file, loan_->is_detached});
    return area;
  }

  std::span<const Cut> cuts_;
  std::mutex mutex_;
  std::vector<DigestSum> sums_;
  std::shared_ptr<Loan> loan_;
  std::vector<int64_t> loan_offsets_;
};

}  // namespace

std::unique_ptr<Staging> stage_on_host(const Manifest& slots, std::span<const Cut> cuts,
                                       std::vector<size_t> leaders, Staging::Destinations to) {
  return std::make_unique<HostStaging>(slots, cuts, std::move(leaders), std::move(to));
}

}  // namespace weightsync::server_side
