#include "trainer_side/capture.h"

#include <gtest/gtest.h>

#include <deque>

#include "kernels/cpu/kernels.h"
#include "tests/chance.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync {
namespace {

// Random tensors, adapters and shardings, with what one pass over each whole tensor gives.
class Example {
 public:
  Example(int seed, int shards) : chance_(seed), shards_(shards) {
    for (int i = 0; i < 6; ++i) {
      const int64_t rows = chance_.between(1, 12);
      const int64_t columns = chance_.between(1, 70);
      const int64_t rank = chance_.between(1, 5);
      ModelTensor tensor{make(rows, columns)};
      LowRank update{.rank = rank, .columns = columns, .scale = 1.5F};
      if (i % 3 == 1) {
        const auto& [a, b, transposed, scale] =
            tensor.adapter.emplace(Adapter{make(rank, columns), make(rows, rank), false, 1.5F});
        std::tie(update.left, update.right) = std::pair(matrix(b), matrix(a));
      } else if (i % 3 == 2) {
        const auto& [a, b, transposed, scale] =
            tensor.adapter.emplace(Adapter{make(rank, rows), make(columns, rank), true, 1.5F});
        std::tie(update.left, update.right) =
            std::pair(matrix(a).transposed(), matrix(b).transposed());
      }
      std::byte* out = expected.emplace_back(rows * columns * 2).data();
      const Run run{tensor.view.data, tensor.view.dtype, out, DType::kBF16, 0, rows * columns};
      sums.push_back(cpu::capture(run, tensor.adapter ? &update : nullptr).sum);
      whole_.tensors.push_back(tensor);
    }
  }

  Positions positions(int rank) const { return {rank % shards_}; }

  Model on_rank(int rank) const {
    Model model = whole_;
    model.positions = positions(rank);
    for (ModelTensor& tensor : model.tensors) {
      cut(tensor, model.positions);
      if (!tensor.adapter) continue;
      cut(tensor.adapter->a, model.positions);
      cut(tensor.adapter->b, model.positions);
    }
    return model;
  }

  std::vector<std::vector<std::byte>> expected;
  std::vector<DigestSum> sums;

 private:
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
  void cut(Holding& holding, const Positions& positions) const {
    const Range held = holding.sharding.held(holding.info.count(), positions);
    const std::lock_guard lock(mutex_);
    std::byte* data = memory_.emplace_back(held.count * size_of(holding.info.dtype)).data();
    holding.view.read(held.first, held.count, data);
    holding.view = TensorView::contiguous(data, holding.info.dtype, {held.count});
  }

  Chance chance_;
  int shards_;
  Model whole_;
  mutable std::mutex mutex_;
  mutable std::deque<std::vector<std::byte>> memory_;
};

TEST(Capture, GivesTheSameBitsForAnyShardingRanksAndWindow) {
  for (int seed = 0; seed < 120; ++seed) {
    const int shards = 1 + seed % 5;
    const int ranks = shards + seed % 3;
    const Example example(seed, shards);
    std::vector<Positions> positions(ranks);
    for (int rank = 0; rank < ranks; ++rank) positions[rank] = example.positions(rank);
    auto found = example.expected;
    for (auto& tensor : found) std::ranges::fill(tensor, std::byte{0});
    std::vector<DigestSum> sums(found.size());
    std::mutex mutex;

    on_ranks(ranks, [&](Group& trainer, Crew& crew) {
      Group& group = seed % 2 == 0 ? crew : trainer;  // with common memory, and without
      const Model model = example.on_rank(crew.rank());
      model.check();
      const Deal deal(model, positions, Deal::kDealtOut);
      std::vector<Target> targets(found.size());
      for (size_t i = 0; i < found.size(); ++i)
        targets[i] = {i, found[i].data() + 2 * deal.piece(i, crew.rank()).first, DType::kBF16};
      const auto result = Capturer(group, int64_t{1} << (seed % 17)).capture(model, deal, targets);
      const std::lock_guard lock(mutex);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += result.tallies[i].sum;
    });
    ASSERT_EQ(found, example.expected) << "seed " << seed;
    ASSERT_EQ(sums, example.sums) << "seed " << seed;  // so no piece was captured twice
  }
}

TEST(Exchange, GivesTheSameBytesAtEveryBucketSize) {
  constexpr int kRanks = 3;
  const std::vector<std::byte> expected = Chance(0).bytes(1600);
  for (const int64_t bucket : {1, 3, 7, 100, 1599, 1 << 30}) {
    on_ranks(kRanks, [&](Group& /*trainer*/, Crew& crew) {
      Chance chance(bucket);
      std::vector<std::byte> found(expected.size());
      Exchange::Parts parts(kRanks);
      for (int64_t at = 0; at < std::ssize(found);) {
        const int64_t size = chance.between(0, std::ssize(found) - at);
        const int64_t owner = chance.between(0, kRanks - 1);
        parts[owner].emplace_back(&found[at], size);
        if (owner == crew.rank()) std::memcpy(&found[at], &expected[at], size);
        at += size;
      }
      Exchange(crew, bucket).complete(parts);
      EXPECT_EQ(found, expected) << "bucket " << bucket;
    });
  }
}

}  // namespace
}  // namespace weightsync
