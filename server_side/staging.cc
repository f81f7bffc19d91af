#include "server_side/staging.h"

#include <cstring>

#include "kernels/cpu/kernels.h"
#include "sync/error.h"

namespace weightsync {

Staging::Staging(const Manifest& slots, std::vector<size_t> leaders,
                 std::vector<TensorView> destinations)
    : slots_(slots),
      leaders_(std::move(leaders)),
      destinations_(std::move(destinations)),
      arrived_(slots.size()),
      sums_(slots.size()),
      loan_offsets_(slots.size()) {}

void Staging::record(const Chunk& chunk) {
  if (chunk.slot >= slots_.size() || leaders_[chunk.slot] != chunk.slot) {
    throw Error(cat("a chunk came for slot ", chunk.slot, ", which expects none"));
  }
  const TensorInfo& slot = slots_[chunk.slot];
  const int64_t size = size_of(slot.dtype);
  if (chunk.offset < 0 || chunk.size <= 0 || chunk.size > slot.bytes() - chunk.offset ||
      chunk.offset % size != 0 || chunk.size % size != 0) {
    throw Error(cat("a chunk does not fit ", slot.name()));
  }
  const std::lock_guard lock(mutex_);
  arrived_[chunk.slot].emplace_back(chunk.offset, chunk.offset + chunk.size);
}

bool Staging::adopt(const Chunk& chunk, const std::shared_ptr<Loan>& loan) {
  if (!destinations_.empty()) return false;
  record(chunk);
  const TensorInfo& slot = slots_[chunk.slot];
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

std::byte* Staging::claim(const Chunk& chunk) {
  if (destinations_.empty()) throw Error("a chunk came by copy where a snapshot was to be shared");
  record(chunk);
  has_written_ = true;
  return destinations_[chunk.slot].data + chunk.offset;
}

// Hashing a chunk as it lands reads it from cache. It stands for hashing the destination
// afterwards, because a version in which any byte was written twice is refused.
void Staging::landed(const Chunk& chunk) {
  const TensorView& view = destinations_[chunk.slot];
  const int64_t size = size_of(view.dtype);
  const DigestSum sum =
      cpu::digest(view.data + chunk.offset, view.dtype, chunk.offset / size, chunk.size / size);
  const std::lock_guard lock(mutex_);
  sums_[chunk.slot] += sum;
}

void Staging::require_coverage() {
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (leaders_[i] != i) continue;
    std::ranges::sort(arrived_[i]);
    arrived_[i].emplace_back(slots_[i].bytes(), slots_[i].bytes());
    int64_t covered = 0;
    for (const auto& [begin, end] : arrived_[i]) {
      if (begin < covered)
        throw Error(cat("part of ", slots_[i].name(), " arrived twice, from byte ", begin));
      if (begin > covered)
        throw Error(
            cat("bytes ", covered, " to ", begin, " of ", slots_[i].name(), " never arrived"));
      covered = end;
    }
  }
}

void Staging::adopt_loan() {
  if (!loan_) {  // every slot is empty
    adopted_ = Area::allocate(slots_);
    return;
  }
  adopted_ = std::static_pointer_cast<Area>(loan_->attachment);
  if (!adopted_ || adopted_->offsets != loan_offsets_) {
    loan_->attachment = adopted_ =
        std::make_shared<Area>(Area{loan_->pages, loan_offsets_, nullptr});
  }
}

const TensorInfo* Staging::first_wrong(const std::vector<std::string>& digests) const {
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].digest(sums_[i]) != digests[i]) return &slots_[i];
  }
  return nullptr;
}

void Staging::verify(const std::vector<std::string>& digests) {
  require_coverage();
  if (destinations_.empty()) {
    adopt_loan();
    sums_ = sum_tensors(adopted_->views(slots_));
    if (first_wrong(digests) != nullptr) {
      // The engine may have written to these pages when it last served them.
      adopted_->memory->forget_writes();
      sums_ = sum_tensors(adopted_->views(slots_));
    }
  }
  for (size_t i = 0; i < destinations_.size(); ++i) {
    if (leaders_[i] == i || slots_[i].bytes() == 0) continue;
    std::memcpy(destinations_[i].data, destinations_[leaders_[i]].data, slots_[i].bytes());
    landed({.slot = i, .size = slots_[i].bytes()});
  }
  if (const TensorInfo* wrong = first_wrong(digests)) {
    throw Error(cat(wrong->name(), " does not match the trainer's digest"));
  }
}

}  // namespace weightsync
