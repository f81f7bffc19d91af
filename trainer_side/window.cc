#include "trainer_side/window.h"

namespace weightsync::trainer_side {
namespace {

// The elements of a factor that merging `piece` of the weight reads.
Range needed(const Adapter& adapter, const Holding& factor, const Range& piece) {
  if (piece.count == 0) return {};
  if (adapter.transposed || &factor == &adapter.a) return {0, factor.info.count()};
  const int64_t rank = adapter.a.info.shape[0];
  const int64_t columns = adapter.a.info.shape[1];
  const int64_t row = piece.first / columns;
  return {row * rank, ((piece.end() + columns - 1) / columns - row) * rank};
}

// Most factors need no gathering: FSDP1 lays them next to their weight, and FSDP2 cuts b as it cuts
// the weight.
bool is_everywhere_needed(const Deal& deal, size_t tensor, const Adapter& adapter,
                          const Holding& factor, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    if (!deal.held(factor, rank).contains(needed(adapter, factor, deal.piece(tensor, rank))))
      return false;
  }
  return true;
}

// `first` is the element of the factor that `data` points at.
Matrix row_major(const Holding& factor, const std::byte* data, int64_t first) {
  const auto origin = reinterpret_cast<uintptr_t>(data) - first * size_of(factor.info.dtype);
  return {std::bit_cast<const std::byte*>(origin), factor.info.dtype, factor.info.shape[1], 1};
}

}  // namespace

Window::Window(const Model& model, const Deal& deal, const Group& group,
               std::span<const Target> targets, int64_t limit)
    : deal_(deal), group_(group) {
  for (const Target& target : targets) {
    add(model.tensors[target.tensor], target);
    if (bytes_ >= limit) break;
  }
}

void Window::add(const ModelTensor& tensor, const Target& target) {
  Job& job = jobs_.emplace_back(Job{&tensor, target, deal_.piece(target.tensor, group_.rank())});
  if (!tensor.adapter) return;
  const auto place = [&](const Holding& factor) {
    if (is_everywhere_needed(deal_, target.tensor, *tensor.adapter, factor, group_.size()))
      return kLocal;
    gathered_.emplace_back(&factor, bytes_);
    return std::exchange(bytes_, align_up(bytes_ + factor.info.bytes()));
  };
  job.a_at = place(tensor.adapter->a);
  job.b_at = place(tensor.adapter->b);
}

Exchange::Parts Window::parts(
    std::byte* factors,
    const std::function<void(const TensorView&, std::span<std::byte>)>& put) const {
  Exchange::Parts parts(group_.size());
  for (const auto& [factor, at] : gathered_) {
    const int64_t size = size_of(factor->info.dtype);
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Range part = deal_.held_first(*factor, rank);
      if (part.count == 0) continue;
      parts[rank].emplace_back(factors + at + part.first * size, part.count * size);
      if (rank == group_.rank()) put(factor->view, parts[rank].back());
    }
  }
  return parts;
}

Matrix Window::matrix_of(const Holding& factor, int64_t at, const std::byte* factors,
                         std::vector<std::byte>& copy) const {
  if (at != kLocal) return row_major(factor, factors + at, 0);
  const Range held = deal_.held(factor, group_.rank());
  if (factor.view.is_contiguous()) return row_major(factor, factor.view.data, held.first);
  copy.resize(held.count * size_of(factor.info.dtype));
  factor.view.read(0, held.count, copy.data());
  return row_major(factor, copy.data(), held.first);
}

std::optional<LowRank> Window::update_of(const Job& job, const std::byte* factors,
                                         Copies& copies) const {
  const auto& adapter = job.tensor->adapter;
  if (!adapter) return std::nullopt;
  const Matrix a = matrix_of(adapter->a, job.a_at, factors, copies[0]);
  const Matrix b = matrix_of(adapter->b, job.b_at, factors, copies[1]);
  return LowRank{adapter->transposed ? a.transposed() : b, adapter->transposed ? b.transposed() : a,
                 adapter->a.info.shape[0], job.tensor->info.shape[1], adapter->scale};
}

}  // namespace weightsync::trainer_side
