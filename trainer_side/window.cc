#include "trainer_side/window.h"

#include "trainer_side/norms.h"

namespace weightsync::trainer_side {

Window::Window(const Model& model, const Deal& deal, const Group& group,
               std::span<const Target> targets, int64_t limit)
    : deal_(deal), group_(group) {
  for (const Target& target : targets) {
    add(model.tensors[target.tensor], target);
    if (bytes_ + norm_bytes_ >= limit) break;
  }
}

// Most factors need no gathering: FSDP1 lays them next to their weight, and FSDP2 cuts b as it cuts
// the weight.
void Window::place(const Job& job, const Holding& factor,
                   const std::function<Range(const Range&)>& needed) {
  for (int rank = 0; rank < ranks(); ++rank) {
    const Range own = piece(job, rank);
    if (own.count == 0 || deal_.held(factor, rank).contains(needed(own))) continue;
    gathered_.push_back(&factor);
    places_[&factor] = std::exchange(bytes_, align_up(bytes_ + factor.info.bytes()));
    return;
  }
}

void Window::add(const ModelTensor& tensor, const Target& target) {
  const Job& job =
      jobs_.emplace_back(Job{&tensor, target, deal_.piece(target.tensor, rank()), norm_bytes_});
  norm_bytes_ += trainer_side::norm_bytes(tensor, ranks());
  for (const Adapter& adapter : tensor.adapters) {
    place(job, adapter.a, [&](const Range& piece) {
      return piece.over(adapter.inputs() * adapter.outputs())
          .times(adapter.rank() * adapter.inputs());
    });
    place(job, adapter.b, [&](const Range& piece) {
      return adapter.experts > 1 ? Range{0, adapter.b.info.count()}
                                 : lines_of(adapter, piece).times(adapter.rank());
    });
    if (adapter.magnitude)
      place(job, *adapter.magnitude, [&](const Range& piece) { return lines_of(adapter, piece); });
  }
  for (const Tokens& tokens : tensor.tokens)
    place(job, tokens.rows,
          [&](const Range& /*piece*/) { return Range{0, tokens.rows.info.count()}; });
}

Exchange::Parts Window::parts(
    std::byte* factors,
    const std::function<void(const TensorView&, std::span<std::byte>)>& put) const {
  Exchange::Parts parts(ranks());
  for (const Holding* factor : gathered_) {
    const int64_t size = size_of(factor->info.dtype);
    for (int rank = 0; rank < ranks(); ++rank) {
      const Range part = deal_.held_first(*factor, rank);
      if (part.count == 0) continue;
      parts[rank].emplace_back(factors + places_.at(factor) + part.first * size, part.count * size);
      if (rank == group_.rank()) put(factor->view, parts[rank].back());
    }
  }
  return parts;
}

Window::Factors Window::factors_of(const Job& job, const std::byte* gathered) const {
  Factors factors;
  for_each_factor(*job.tensor, [&](const Holding& factor) {
    if (const auto place = places_.find(&factor); place != places_.end()) {
      factors.origins[&factor] = gathered + place->second;
      return;
    }
    const Range held = deal_.held(factor, rank());
    std::byte* data = factor.view.data;
    if (!factor.view.is_contiguous()) {
      data = factors.copies.emplace_back(held.count * size_of(factor.info.dtype)).data();
      factor.view.read(0, held.count, data);
    }
    factors.origins[&factor] = displaced(data, -held.first, factor.info.dtype);
  });
  return factors;
}

}  // namespace weightsync::trainer_side
