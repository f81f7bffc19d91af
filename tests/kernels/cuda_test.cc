// Compares the CUDA kernels with the CPU kernels, which tests/python/model/test_kernels.py checks
// against ATen.
#include <gtest/gtest.h>

#include <functional>
#include <numeric>

#include "kernels/cpu/kernels.h"
#include "tests/kernels/rig.h"
#include "tests/support/chance.h"

namespace weightsync::cuda {
namespace {

using Bytes = std::vector<std::byte>;

// A copy on the rig, which begins `shift` bytes into an allocation and ends where that does.
class Buffer {
 public:
  explicit Buffer(const Bytes& bytes, int64_t shift = 0)
      : memory_(rig::allocate(bytes.size() + shift)), size_(bytes.size()), shift_(shift) {
    rig::copy(data(), bytes.data(), size_);
  }
  std::byte* data() const { return memory_.get() + shift_; }
  Bytes bytes() const {
    Bytes bytes(size_);
    rig::copy(bytes.data(), data(), size_);
    return bytes;
  }

 private:
  std::shared_ptr<std::byte> memory_;
  size_t size_;
  int64_t shift_;
};

Bytes poison(int64_t size) {
  return Bytes(size, std::byte{0xa5});
}

TensorStats stats_of(const std::function<void(Batches&, TensorStats*)>& add) {
  const Buffer total(Bytes(sizeof(TensorStats), std::byte{0}));
  Batches batches;
  add(batches, reinterpret_cast<TensorStats*>(total.data()));
  for (const Batch& batch : batches.all()) rig::run(batch);
  TensorStats stat;
  rig::copy(&stat, total.data(), sizeof stat);
  return stat;
}

// `left` and `right` hold the update's factors.
struct Case {
  Bytes in;
  DType from = DType::kF32;
  DType to = DType::kF32;
  int64_t first = 0;
  int64_t in_shift = 0;
  int64_t out_shift = 0;
  std::optional<LowRank> update;
  Bytes left;
  Bytes right;
  int64_t skipped_rows = 0;  // of `left`, which begins after them

  std::optional<LowRank> update_in(const std::byte* of_left, const std::byte* of_right) const {
    std::optional<LowRank> placed = update;
    if (!placed) return placed;
    const int64_t skipped = skipped_rows * placed->left.row_stride * size_of(placed->left.dtype);
    placed->left.data = std::bit_cast<const std::byte*>(std::bit_cast<intptr_t>(of_left) - skipped);
    placed->right.data = of_right;
    return placed;
  }

  testing::AssertionResult agrees() const {
    const int64_t count = std::ssize(in) / size_of(from);
    Bytes expected(count * size_of(to));
    const auto on_cpu = update_in(left.data(), right.data());
    const TensorStats wanted = cpu::capture({in.data(), from, expected.data(), to, first, count},
                                            on_cpu ? &*on_cpu : nullptr);
    const Buffer source(in, in_shift * size_of(from));
    const Buffer target(poison(std::ssize(expected)), out_shift * size_of(to));
    const std::array factors{Buffer(left), Buffer(right)};
    const auto on_rig = update_in(factors[0].data(), factors[1].data());
    const TensorStats found = stats_of([&](Batches& batches, TensorStats* total) {
      batches.capture({source.data(), from, target.data(), to, first, count},
                      on_rig ? &*on_rig : nullptr, total);
    });
    if (target.bytes() != expected) return testing::AssertionFailure() << "the bits differ";
    if (found.sum != wanted.sum) return testing::AssertionFailure() << "the digests differ";
    if (found.peak != wanted.peak) return testing::AssertionFailure() << "the peaks differ";
    return testing::AssertionSuccess();
  }
};

// Half are aligned as in a snapshot. A third lie beyond the reach of a 32-bit index.
void place(Case& one, Chance& chance, int64_t unit) {
  one.first = chance.between(0, 3 * unit) + (chance.between(0, 2) == 0 ? unit << 33 : 0);
  one.in_shift = chance.between(0, 1) == 0 ? one.first % 16 : chance.between(0, 15);
  one.out_shift = chance.between(0, 3) > 0 ? one.first % 16 : chance.between(0, 15);
}

TEST(CudaKernels, CastAnyRangeAsTheCpuDoes) {
  for (int seed = 0; seed < 150; ++seed) {
    Chance chance(seed);
    Case one{.from = chance.castable(), .to = chance.castable()};
    one.in = chance.numbers(one.from, chance.between(0, seed % 3 == 0 ? 2 * kFlatTile + 99 : 99));
    place(one, chance, kFlatTile);
    ASSERT_TRUE(one.agrees()) << "seed " << seed;
  }
}

TEST(CudaKernels, MergeAnyRangeAsTheCpuDoes) {
  for (int seed = 0; seed < 150; ++seed) {
    Chance chance(seed);
    const int64_t columns = seed % 5 == 0 ? chance.between(1, 99) : 8 * chance.between(1, 70);
    const int64_t rank =
        std::array<int64_t, 3>{16, chance.between(0, 16), chance.between(17, 40)}[seed % 3];
    const int64_t count = chance.between(1, columns * (seed % 4 == 0 ? 2 * kTileRows + 9 : 20));
    Case one{.from = chance.castable(), .to = chance.castable()};
    one.in = chance.numbers(one.from, count);
    place(one, chance, columns);
    one.skipped_rows = one.first / columns;
    const int64_t rows = (one.first + count + columns - 1) / columns - one.skipped_rows;
    const bool transposed = seed % 7 < 2;
    const DType of_left = chance.castable();
    const DType of_right = chance.castable();
    one.left = chance.numbers(of_left, rows * rank);
    one.right = chance.numbers(of_right, rank * columns);
    one.update = {{nullptr, of_left, transposed ? 1 : rank, transposed ? rows : 1},
                  {nullptr, of_right, transposed ? 1 : columns, transposed ? rank : 1},
                  rank,
                  columns,
                  0.3F};
    ASSERT_TRUE(one.agrees()) << "seed " << seed;
  }
}

TEST(CudaKernels, KeepSubnormalsThroughAMerge) {
  Chance chance(0);
  const auto tiny = [&](int64_t count, float scale) {
    Bytes bytes = chance.numbers(DType::kF32, count);
    for (int64_t i = 0; i < count; ++i)
      scalar::store(bytes.data(), DType::kF32, i, scalar::read<float>(bytes.data(), i) * scale);
    return bytes;
  };
  const LowRank update{{nullptr, DType::kF32, 4, 1}, {nullptr, DType::kF32, 64, 1}, 4, 64, 0.7F};
  const Case one{.in = tiny(9 * 64 + 5, 1e-39F),
                 .update = update,
                 .left = tiny(40, 1e-20F),
                 .right = tiny(256, 1e-19F)};
  EXPECT_TRUE(one.agrees());
}

TEST(CudaKernels, RoundEveryExponentAndEveryHalfAsTheCpuDoes) {
  std::vector<uint32_t> floats;
  for (uint32_t high = 0; high < (1U << 20); high += high % 512 < 32 ? 1 : 40) {
    for (const uint32_t low : {0U, 1U, 0xfffU}) floats.push_back(high << 12 | low);
  }
  std::vector<uint16_t> halves(1 << 16);
  std::iota(halves.begin(), halves.end(), 0);
  for (const DType from : {DType::kF32, DType::kBF16, DType::kF16}) {
    const auto bytes =
        from == DType::kF32 ? std::as_bytes(std::span(floats)) : std::as_bytes(std::span(halves));
    for (const DType to : {DType::kF32, DType::kBF16, DType::kF16}) {
      EXPECT_TRUE((Case{{bytes.begin(), bytes.end()}, from, to}.agrees()))
          << name_of(from) << " to " << name_of(to);
    }
  }
}

// It is too slow for the host. `./run gpu tune` runs it.
TEST(CudaKernels, DISABLED_RoundEveryFloatToBf16AsTheCpuDoes) {
  std::vector<uint32_t> floats(1 << 23);
  for (uint32_t sign_and_exponent = 0; sign_and_exponent < 512; ++sign_and_exponent) {
    std::iota(floats.begin(), floats.end(), sign_and_exponent << 23);
    const auto bytes = std::as_bytes(std::span(floats));
    ASSERT_TRUE((Case{{bytes.begin(), bytes.end()}, DType::kF32, DType::kBF16}.agrees()))
        << sign_and_exponent;
  }
}

TEST(CudaKernels, CopyCheckAndDigestEveryOtherDtype) {
  for (int seed = 0; seed < 130; ++seed) {
    Chance chance(seed);
    const auto dtype = static_cast<DType>(3 + seed % 17);
    const int64_t count = chance.between(1, seed < 13 ? kFlatTile + 999 : 150);
    Case one{chance.bytes(count * size_of(dtype)), dtype, dtype};
    place(one, chance, kFlatTile);
    ASSERT_TRUE(one.agrees()) << "seed " << seed;
  }
}

TEST(CudaKernels, ACopyKeepsEveryBitAndADigestWritesNothing) {
  for (int seed = 0; seed < 48; ++seed) {
    Chance chance(seed);
    const auto dtype = static_cast<DType>(seed % 20);
    const int64_t count = chance.between(1, 5000);
    const int64_t first = chance.between(0, 5000);
    const Bytes bytes = chance.bytes(count * size_of(dtype));  // with NaNs of all kinds
    const Buffer source(bytes);
    const Buffer target(poison(std::ssize(bytes)));
    for (std::byte* out : {target.data(), static_cast<std::byte*>(nullptr)}) {
      const TensorStats found = stats_of([&](Batches& batches, TensorStats* total) {
        batches.copy({source.data(), dtype, out, dtype, first, count}, total);
      });
      ASSERT_EQ(found.sum, cpu::digest(bytes.data(), dtype, first, count)) << "seed " << seed;
    }
    ASSERT_EQ(target.bytes(), bytes) << "seed " << seed;
  }
}

TEST(CudaKernels, OneLaunchMovesManyRangesOfAnyAlignment) {
  Chance chance(0);
  const Bytes bytes = chance.bytes(100'000);
  for (const int64_t shift : {0, 1, 2}) {
    const Buffer source(bytes, shift);
    const Buffer target(poison(std::ssize(bytes)));
    stats_of([&](Batches& batches, TensorStats* /*total*/) {
      int ranges = 0;
      for (int64_t at = 0; at < std::ssize(bytes); ++ranges) {
        const int64_t size = std::min(chance.between(0, 1000), std::ssize(bytes) - at);
        batches.move(target.data() + at, source.data() + at, size);
        at += size;
      }
      EXPECT_LE(batches.all().size(), ranges / 30 + 1);
    });
    EXPECT_EQ(target.bytes(), bytes);
  }
}

TEST(CudaKernels, PackAndDigestSomeColumnsOfAMatrix) {
  for (int seed = 0; seed < 96; ++seed) {
    Chance chance(seed);
    const auto dtype = static_cast<DType>(seed % 20);
    const int64_t size = size_of(dtype);
    const int64_t grain = seed / 16 % 2 == 0 ? kOctet : 1;
    const Gaps gaps{grain * chance.between(1, 200), grain * chance.between(1, 20)};
    const int64_t first = chance.between(0, 3 * gaps.run);
    const int64_t count = chance.between(1, seed % 3 == 0 ? 3 * kSpreadTile : 99);
    const int64_t origin = grain * chance.between(0, 999) + (seed % 5 == 0 ? int64_t{1} << 40 : 0);
    const auto place = [&](int64_t i) {
      return i / gaps.run * (gaps.run + gaps.gap) + i % gaps.run;
    };

    const Bytes spread = chance.bytes((place(first + count - 1) + 1 - place(first)) * size);
    Bytes packed;
    DigestSum wanted;
    for (int64_t i = first; i < first + count; ++i) {
      const std::byte* element = &spread[(place(i) - place(first)) * size];
      packed.insert(packed.end(), element, element + size);
      wanted += cpu::digest(element, dtype, origin + place(i), 1);
    }
    const Buffer source(spread, place(first) % 16 * size);
    const Buffer target(poison(count * size), (first + seed % 7 / 6) % 16 * size);
    stats_of([&](Batches& batches, TensorStats* /*total*/) {
      batches.pack(target.data(), source.data(), first * size, count * size, gaps.times(size));
    });
    ASSERT_EQ(target.bytes(), packed) << "seed " << seed;
    const TensorStats found = stats_of([&](Batches& batches, TensorStats* total) {
      batches.digest({target.data(), dtype, nullptr, dtype, first, count}, origin + place(first),
                     gaps, total);
    });
    ASSERT_EQ(found.sum, wanted) << "seed " << seed;
  }
}

// Squares two halves apart, adds them up, and scales the weight to the given magnitudes.
void normalise(NormWork whole, int64_t half, const std::byte* magnitudes, SquareSum* others,
               const std::function<void(const NormWork&)>& run) {
  const int64_t first = whole.by_column ? 0 : whole.first_row();
  const int64_t lines = (whole.by_column ? whole.columns : whole.end_row()) - first;
  const auto step = [&](NormWork::Kind kind, int64_t from, int64_t count, const void* in,
                        SquareSum* sums) {
    run({kind, from, count, static_cast<const std::byte*>(in), whole.out, DType::kBF16, sums,
         whole.gains, whole.columns, whole.by_column});
  };
  step(NormWork::kSquare, whole.first, half, whole.in, whole.sums);
  step(NormWork::kSquare, whole.first + half, whole.count - half, whole.in + 4 * half, others);
  step(NormWork::kAdd, first, lines, others + first, whole.sums);
  step(NormWork::kGain, first, lines, magnitudes, whole.sums);
  step(NormWork::kScale, whole.first, whole.count, whole.in, whole.sums);
}

TEST(CudaKernels, NormaliseRowsAndColumnsAsEveryCpuDoesWhereverTheyAreCut) {
  for (int seed = 0; seed < 40; ++seed) {
    Chance chance(seed);
    const int64_t columns = chance.between(1, seed % 4 == 0 ? 20'000 : 300);
    NormWork work{.first = chance.between(0, 3 * columns),
                  .count = chance.between(2, 50'000),
                  .columns = columns,
                  .by_column = seed / 4 % 2 == 0};
    const int64_t lines = work.by_column ? columns : work.end_row();
    const Bytes values = chance.numbers(DType::kF32, work.count);
    const Bytes magnitudes = chance.numbers(DType::kBF16, lines);
    const std::array on_rig{Buffer(values), Buffer(magnitudes), Buffer(poison(4 * work.count)),
                            Buffer(poison(4 * lines)),
                            Buffer(Bytes(2 * lines * sizeof(SquareSum)))};
    work.in = on_rig[0].data();
    work.out = reinterpret_cast<float*>(on_rig[2].data());
    work.gains = reinterpret_cast<float*>(on_rig[3].data());
    work.sums = reinterpret_cast<SquareSum*>(on_rig[4].data());
    normalise(work, chance.between(1, work.count - 1), on_rig[1].data(), work.sums + lines,
              [](const NormWork& step) { rig::run(step); });

    for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
      std::vector<float> out(work.count + lines);
      std::vector<SquareSum> sums(2 * lines);
      work.in = values.data();
      work.out = out.data();
      work.gains = &out[work.count];
      work.sums = sums.data();
      normalise(work, chance.between(1, work.count - 1), magnitudes.data(), &sums[lines],
                [&](const NormWork& step) { cpu::run(step, set); });
      ASSERT_TRUE(
          std::ranges::equal(on_rig[2].bytes(), std::as_bytes(std::span(out).first(work.count))))
          << "seed " << seed << " on " << set.name;
    }
  }
}

TEST(CudaKernels, UnpackAnyRangeOfAQuantisedWeightAsTheCpuDoes) {
  for (int seed = 0; seed < 60; ++seed) {
    Chance chance(seed);
    const bool has_nibbles = seed % 3 > 0;
    const bool is_nested = seed % 3 == 2;
    Unpacking work{.first = chance.between(0, 300),
                   .count = chance.between(1, 3000),
                   .dtype = chance.castable(),
                   .block = has_nibbles ? 32 << seed % 4 : chance.between(1, 99),
                   .nested_block = 4};
    const int64_t end = work.first + work.count;
    const int64_t blocks = (end - 1) / work.block + 1;
    const std::array arrays{chance.bytes(has_nibbles ? (end + 1) / 2 - work.first / 2 : work.count),
                            is_nested ? chance.bytes(blocks) : chance.numbers(DType::kF32, blocks),
                            chance.numbers(DType::kF32, 256),
                            chance.numbers(DType::kF32, (blocks + 3) / 4)};
    const auto with = [&](const std::array<const std::byte*, 4>& at, std::byte* out) {
      const auto* table = reinterpret_cast<const float*>(at[2]);
      work.codes = at[0];
      work.out = reinterpret_cast<float*>(out);
      work.absmax = at[1];
      work.table = has_nibbles ? table : nullptr;
      work.nested_table = work.nested_offset = is_nested ? table : nullptr;
      work.nested_absmax = reinterpret_cast<const float*>(at[3]);
      return work;
    };
    Bytes expected(4 * work.count);
    cpu::run(with({arrays[0].data(), arrays[1].data(), arrays[2].data(), arrays[3].data()},
                  expected.data()));
    const std::vector<Buffer> held(arrays.begin(), arrays.end());
    const Buffer out(poison(4 * work.count));
    rig::run(with({held[0].data(), held[1].data(), held[2].data(), held[3].data()}, out.data()));
    ASSERT_EQ(out.bytes(), expected) << "seed " << seed;
  }
}

TEST(CudaKernels, QuantiseAnyRowsAndColumnsAsTheCpuDoes) {
  for (int seed = 0; seed < 60; ++seed) {
    Chance chance(seed);
    const Blocks blocks{chance.between(1, 30), chance.between(1, 90), chance.between(1, 9),
                        chance.between(1, 40)};
    const int64_t column = chance.between(0, blocks.columns - 1);
    const int64_t width = chance.between(1, blocks.columns - column);
    const int64_t count = 2 * blocks.rows * width;
    const int64_t scales = 2 * blocks.bands() * blocks.across();
    Bytes peaks(4 * scales);  // one block has a larger peak on another rank
    scalar::store(peaks.data(), DType::kF32, chance.between(0, scales - 1), 300);
    const Buffer held_peaks(peaks);
    const auto compare = [&](Fp8Work::Kind kind, const Bytes& in, int64_t size) {
      Bytes expected = poison(size);
      const Buffer held(in);
      const Buffer out(expected);
      const bool of_blocks = kind == Fp8Work::kScales;
      Fp8Work work{kind,
                   in.data(),
                   expected.data(),
                   of_blocks ? scales : count,
                   reinterpret_cast<uint32_t*>(peaks.data()),
                   column,
                   {width, blocks.columns - width},
                   blocks,
                   seed % 2 == 0 ? DType::kF32 : DType::kBF16};
      cpu::run(work);
      std::tie(work.in, work.out) = std::pair(held.data(), out.data());
      work.peaks = reinterpret_cast<uint32_t*>(held_peaks.data());
      rig::run(work);
      EXPECT_TRUE(out.bytes() == expected && held_peaks.bytes() == peaks) << "seed " << seed;
    };
    const Bytes values = chance.numbers(DType::kF32, count);
    compare(Fp8Work::kMeasure, values, 0);
    compare(Fp8Work::kQuantise, values, count);
    compare(Fp8Work::kScales, {}, 4 * scales);
  }
}

TEST(CudaKernels, PackAndUnpackAStridedTensor) {
  for (const int size : {1, 2, 4, 8}) {
    // The transpose of the first 40 columns of a 50 by 41 matrix, from its element 7 on.
    const Bytes matrix = Chance(size).bytes(50 * 41 * size);
    Bytes packed;
    Bytes sparse = poison(std::ssize(matrix));
    for (int i = 7; i < 40 * 50; ++i) {
      const int at = (i % 50 * 41 + i / 50) * size;
      packed.insert(packed.end(), matrix.begin() + at, matrix.begin() + at + size);
      std::copy_n(matrix.begin() + at, size, sparse.begin() + at);
    }
    const Buffer source(matrix);
    const Buffer between(poison(std::ssize(packed)));
    const Buffer target(poison(std::ssize(matrix)));
    rig::run(StridedCopy{source.data(), between.data(), true, size, 2, {40, 50}, {1, 41}, 7, 1993});
    rig::run(
        StridedCopy{target.data(), between.data(), false, size, 2, {40, 50}, {1, 41}, 7, 1993});
    EXPECT_EQ(between.bytes(), packed);
    EXPECT_EQ(target.bytes(), sparse);
  }
}

template <typename T>
std::vector<T> items_in(const Buffer& buffer) {
  const Bytes bytes = buffer.bytes();
  std::vector<T> items(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(items.data()));
  return items;
}

TEST(CudaChanges, ListedChangesRebuildTheValuesAndUnlistedTilesAreDenseOrDidNotFit) {
  using Listing = FindChanges::Listing;
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Chance chance(seed);
    const int64_t words = chance.between(1, int64_t{5} * FindChanges::kTile);
    const Bytes old = chance.bytes(2 * words);
    Bytes changed = old;
    const int64_t longest_gap = std::array{1, 4, 6, 100, 9000}[seed % 5];
    std::vector<uint32_t> counts(tiles_of(FindChanges{.words = words}));
    for (int64_t word = seed % 2; word < words; word += chance.between(1, longest_gap)) {
      changed[2 * word + chance.between(0, 1)] ^= static_cast<std::byte>(chance.between(1, 255));
      ++counts[word / FindChanges::kTile];
    }
    const int64_t shift = seed % 3 == 0 ? 2 * chance.between(1, 7) : 0;
    const auto capacity = static_cast<uint32_t>(seed % 7 == 3 ? words / 200 + 1 : words);
    const Buffer now(changed, shift);
    const Buffer before(old, shift);
    const Buffer out = seed % 4 < 2 ? before : Buffer(poison(2 * words), shift);
    const Buffer listings(poison(std::ssize(counts) * int64_t{sizeof(Listing)}));
    const Buffer list(poison(capacity * int64_t{sizeof(ListedChange)}));
    const Buffer claimed(Bytes(8, std::byte{0}));
    auto* const first = reinterpret_cast<ListedChange*>(list.data());
    rig::run(FindChanges{now.data(), before.data(), out.data(), words,
                         reinterpret_cast<Listing*>(listings.data()), first, capacity,
                         reinterpret_cast<uint64_t*>(claimed.data())});
    ASSERT_EQ(out.bytes(), changed);

    Bytes expected = old;
    std::vector<AddChanges::Tile> tiles;
    const std::vector<ListedChange> listed = items_in<ListedChange>(list);
    for (const Listing& listing : items_in<Listing>(listings)) {
      const int64_t at = 2 * std::ssize(tiles) * FindChanges::kTile;
      ASSERT_EQ(listing.count, counts[tiles.size()]);
      tiles.emplace_back();
      if (listing.first == Listing::kUnlisted) {
        EXPECT_TRUE(listing.count > FindChanges::kMostInTile ||
                    items_in<uint64_t>(claimed)[0] > capacity);
        std::copy_n(&changed[at],
                    std::min<int64_t>(int64_t{2} * FindChanges::kTile, 2 * words - at),
                    &expected[at]);
        continue;
      }
      EXPECT_TRUE(std::ranges::is_sorted(std::span(listed).subspan(listing.first, listing.count),
                                         {}, &ListedChange::word));
      tiles.back() = {out.data() + at, first + listing.first, listing.count};
    }
    const auto laid = std::as_bytes(std::span(tiles));
    const Buffer placed(Bytes(laid.begin(), laid.end()));
    AddChanges adding{reinterpret_cast<AddChanges::Tile*>(placed.data()),
                      static_cast<uint32_t>(tiles.size()), true};
    rig::run(adding);
    EXPECT_EQ(out.bytes(), expected);
    adding.is_reversed = false;
    rig::run(adding);
    EXPECT_EQ(out.bytes(), changed);
  }
}

}  // namespace
}  // namespace weightsync::cuda
