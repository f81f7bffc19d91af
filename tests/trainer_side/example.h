#pragma once

#include <deque>
#include <mutex>

#include "kernels/cpu/kernels.h"
#include "tests/cards.h"
#include "tests/chance.h"
#include "trainer_side/capture.h"

namespace weightsync::trainer_side {

/// Random tensors, adapters and shardings, with what one pass over each whole tensor gives.
class Example {
 public:
  Example(int seed, int shards) : chance_(seed), shards_(shards) {
    for (int i = 0; i < 6; ++i) {
      const int64_t rows = chance_.between(1, 12);
      const int64_t columns =
          chance_.between(0, 1) == 0 ? chance_.between(1, 70) : 8 * chance_.between(1, 9);
      const int64_t rank = chance_.between(1, 5);
      ModelTensor tensor{make(rows, columns)};
      LowRank update{.rank = rank, .columns = columns, .scale = 1.5F};
      if (i % 3 == 1) {
        const auto& [a, b, transposed, scale, experts, magnitude] = tensor.adapters.emplace_back(
            Adapter{make(rank, columns), make(rows, rank), false, 1.5F});
        std::tie(update.left, update.right) = std::pair(matrix(b), matrix(a));
      } else if (i % 3 == 2) {
        const auto& [a, b, transposed, scale, experts, magnitude] = tensor.adapters.emplace_back(
            Adapter{make(rank, rows), make(columns, rank), true, 1.5F});
        std::tie(update.left, update.right) =
            std::pair(matrix(a).transposed(), matrix(b).transposed());
      }
      std::byte* out = expected.emplace_back(rows * columns * 2).data();
      const Run run{tensor.view.data, tensor.view.dtype, out, DType::kBF16, 0, rows * columns};
      sums.push_back(cpu::capture(run, tensor.adapters.empty() ? nullptr : &update).sum);
      whole_.tensors.push_back(tensor);
    }
    for (int kind = 0; kind < 4; ++kind) add_elaborate(kind);
  }

  Positions positions(int rank) const { return {rank % shards_}; }

  Model on_rank(int rank, Device device = {}) const {
    Model model = whole_;
    model.device = device;
    model.positions = positions(rank);
    for (ModelTensor& tensor : model.tensors) {
      cut(tensor, model);
      for_each_factor(tensor, [&](Holding& factor) { cut(factor, model); });
    }
    return model;
  }

  std::vector<std::vector<std::byte>> expected;
  std::vector<DigestSum> sums;

 private:
  /// DoRA by rows and by columns, a stack of experts, or tokens. What is expected of these is what
  /// one rank makes of them on the CPU, which tests/python checks against PEFT.
  void add_elaborate(int kind) {
    const int64_t experts = kind == 2 ? chance_.between(2, 4) : 1;
    const int64_t rows = chance_.between(2, 12);
    const int64_t columns = chance_.between(1, 9) * (chance_.between(0, 1) == 0 ? 8 : 3);
    ModelTensor tensor{make(experts * rows, columns)};
    if (kind == 2) tensor.info.shape = {experts, rows, columns};
    if (kind == 3)
      tensor.tokens.push_back({make(2, columns), {rows - 1, chance_.between(0, rows - 2)}});
    const bool transposed = kind == 1 || (kind == 2 && chance_.between(0, 1) == 0);
    const int64_t outputs = transposed ? columns : rows;
    for (int64_t left = kind == 3 ? 0 : chance_.between(1, 3); left > 0; --left) {
      const int64_t rank = experts * chance_.between(1, 5);
      tensor.adapters.push_back({make(rank, transposed ? rows : columns), make(outputs, rank),
                                 transposed, 0.7F, experts});
      if (kind < 2 && left != 2) tensor.adapters.back().magnitude = make(outputs, 1);
    }
    whole_.tensors.push_back(tensor);

    tensor.sharding = {};
    for_each_factor(tensor, [](Holding& factor) { factor.sharding = {}; });
    const Model model{{tensor}};
    const Target target{0, expected.emplace_back(tensor.info.count() * 2).data(), DType::kBF16};
    Alone alone;
    sums.push_back(Capturer(alone)
                       .capture(model, Deal(model, {{}}, Deal::kDealtOut), {&target, 1})
                       .tallies[0]
                       .sum);
  }

  Holding make(int64_t rows, int64_t columns) {
    const DType dtype = chance_.castable();
    std::byte* data = memory_.emplace_back(chance_.numbers(dtype, rows * columns)).data();
    const int64_t offset = chance_.between(0, 100);
    const std::array<Sharding, 3> shardings{
        {{},
         {.chunk = (rows + shards_ - 1) / shards_ * columns},
         {.offset = offset,
          .chunk = (offset + rows * columns) / shards_ + chance_.between(1, 99)}}};
    return {.info = {{cat("t", memory_.size())}, {rows, columns}, dtype},
            .sharding = shardings[chance_.between(0, 2)],
            .view = TensorView::contiguous(data, dtype, {rows, columns})};
  }
  static Matrix matrix(const Holding& factor) {
    return {factor.view.data, factor.view.dtype, factor.info.shape[1], 1};
  }
  // A copy, so that a read outside the piece cannot find the right values.
  void cut(Holding& holding, const Model& model) const {
    const Range held = holding.sharding.held(holding.info.count(), model.positions);
    std::vector<std::byte> bytes(held.count * size_of(holding.info.dtype));
    holding.view.read(held.first, held.count, bytes.data());
    const std::lock_guard lock(mutex_);
    std::byte* data =
        model.device.is_gpu()
            ? on_cards_.emplace_back(gpu::allocate(model.device.index, std::ssize(bytes)))->data()
            : memory_.emplace_back(bytes.size()).data();
    cards::put(model.device, data, bytes);
    holding.view = TensorView::contiguous(data, holding.info.dtype, {held.count});
    holding.view.device = model.device;
  }

  Chance chance_;
  int shards_;
  Model whole_;
  mutable std::mutex mutex_;
  mutable std::deque<std::vector<std::byte>> memory_;
  mutable std::vector<std::shared_ptr<Memory>> on_cards_;
};

}  // namespace weightsync::trainer_side
