// Merges, casts, checks and digests kTileRows by kTileColumns of a weight. The factors pass through
// shared memory. A warp spans the tile's width, and each thread keeps a few rows of one octet.
#pragma once

#include "kernels/cuda/element_tile.h"

namespace weightsync::cuda {

constexpr int kWarp = 32;
constexpr int kRankStep = 16;
constexpr int kResidentRank = WEIGHTSYNC_RESIDENT_RANK;
static_assert(kTileColumns == kWarp * kOctet && kTileRows == kThreads);

struct MergeShared {
  std::array<std::array<Quad, kTileRows / 4>, kResidentRank> left;
  // The halves of an octet lie apart, so that a warp reads each without bank conflicts.
  std::array<std::array<std::array<Quad, kWarp>, 2>, kResidentRank> right;
  // A row of the tile touches two digest blocks at most.
  std::array<std::array<Quad, 2>, kTileRows> multipliers;
};

template <int kFrom, int kTo>
class MergeTile {
 public:
  WEIGHTSYNC_DEVICE MergeTile(MergeShared& shared, const Job& job, uint32_t tile)
      : shared_(shared), job_(job), stride_(job.update.columns) {
    const auto across = static_cast<uint32_t>((stride_ + kTileColumns - 1) / kTileColumns);
    const int64_t skipped_rows = int64_t{tile / across} * kTileRows;
    row_ = job.run.first / stride_ + skipped_rows;
    column_ = int64_t{tile % across} * kTileColumns;
    rows_ = static_cast<int>(std::min(job.run.count / stride_ - skipped_rows, int64_t{kTileRows}));
    columns_ = static_cast<int>(std::min(stride_ - column_, int64_t{kTileColumns}));
    skipped_ = skipped_rows * stride_ + column_;
  }

  template <typename Block>
  WEIGHTSYNC_DEVICE void run(Block& block) const {
    typename Block::template PerThread<State> states;
    const auto rank = static_cast<int>(job_.update.rank);
    const bool stays = rank <= kResidentRank;  // the factors are fetched once
    block.each([&](int thread) {
      fetch_multipliers(thread);
      for (int k = 0; stays && k < kResidentRank && (k == 0 || k < rank); k += kRankStep)
        fetch_factors(thread, k, k,
                      kResidentRank > kRankStep ? std::min(rank - k, int{kRankStep}) : rank, true);
    });
    block.sync();
    for (int pass = 0; pass < rows_; pass += kPassRows) {
      block.each([&](int thread) { begin(states[thread], thread, pass); });
      for (int k = 0; k < rank; k += kRankStep) {
        const int depth = std::min(rank - k, int{kRankStep});
        if (!stays) {
          block.sync();
          block.each([&](int thread) {
            fetch_factors(thread, k, 0, depth, thread / kPassRows == pass / kPassRows);
          });
          block.sync();
        }
        const int first_k = kResidentRank > kRankStep && stays ? k : 0;
        block.each([&](int thread) { accumulate(states[thread], thread, pass, first_k, depth); });
      }
      block.each([&](int thread) { finish(states[thread], thread, pass); });
    }
    block.each([&](int thread) { block.add(job_.stat, states[thread].stat); });
  }

 private:
  static constexpr int kRows = WEIGHTSYNC_MERGED_ROWS;  // rows per thread
  static constexpr int kPassRows = kRows * kThreads / kWarp;
  static constexpr int kWords = kTo / 2;

  struct State {
    std::array<Octet<kFrom>, kRows> weights{};
    std::array<Octet<4>, kRows> chains{};
    TensorStats stat;
  };

  WEIGHTSYNC_DEVICE static int first_row(int thread, int pass) {
    return pass + thread / kWarp * kRows;
  }
  WEIGHTSYNC_DEVICE bool is_live(int thread, int row) const {
    return row < rows_ && thread % kWarp * kOctet < columns_;
  }
  /// Returns the index, within the run, of the thread's first element in that row.
  WEIGHTSYNC_DEVICE int64_t element(int thread, int row) const {
    return skipped_ + row * stride_ + thread % kWarp * kOctet;
  }
  WEIGHTSYNC_DEVICE int64_t first_word(int row) const {
    return (job_.run.first + element(0, row)) * kWords;
  }

  WEIGHTSYNC_DEVICE void fetch_multipliers(int row) const {
    for (int i = 0; i < 2 * kDigestLanes; ++i) {
      shared_.multipliers[row][i / kDigestLanes][i % kDigestLanes] =
          block_multiplier(first_word(row) / kDigestBlock + i / kDigestLanes, i % kDigestLanes);
    }
  }

  /// Reads `depth` elements of a factor, `step` apart, with all loads in flight together.
  template <typename Put>
  WEIGHTSYNC_DEVICE static void fetch(const Matrix& factor, int64_t at, int64_t step, int depth,
                                      const Put& put) {
    const std::byte* data = factor.data;
    const auto as = [&](DType dtype) {
      std::array<uint32_t, kRankStep> bits{};
      WEIGHTSYNC_UNROLL
      for (int k = 0; k < kRankStep; ++k) {
        if (k < depth) bits[k] = load_widened(data, dtype, at + k * step);
      }
      WEIGHTSYNC_UNROLL
      for (int k = 0; k < kRankStep; ++k) put(k, bits[k]);
    };
    if (factor.dtype == DType::kF32) return as(DType::kF32);
    if (factor.dtype == DType::kBF16) return as(DType::kBF16);
    for (int k = 0; k < depth; ++k) put(k, load_widened(data, DType::kF16, at + k * step));
  }

  /// Loads factors into shared memory, from `first_k` on. Rows and columns past the tile's edge
  /// repeat the values at the edge, and no output is stored for them.
  WEIGHTSYNC_DEVICE void fetch_factors(int thread, int k, int first_k, int depth,
                                       bool with_left) const {
    const Matrix& left = job_.update.left;
    const Matrix& right = job_.update.right;
    if (with_left) {
      const int64_t row = row_ + std::min(thread, rows_ - 1);
      fetch(
          left, row * left.row_stride + k * left.column_stride, left.column_stride, depth,
          [&](int i, uint32_t bits) { shared_.left[first_k + i][thread / 4][thread % 4] = bits; });
    }
    for (int at = thread; at < kTileColumns; at += kThreads) {
      const int64_t column = column_ + std::min(at, columns_ - 1);
      fetch(right, k * right.row_stride + column * right.column_stride, right.row_stride, depth,
            [&](int i, uint32_t bits) {
              shared_.right[first_k + i][at / 4 % 2][at / kOctet][at % 4] = bits;
            });
    }
  }

  /// Starts loading the weights, so that the loads overlap with computing the FMA chains.
  WEIGHTSYNC_DEVICE void begin(State& state, int thread, int pass) const {
    const std::byte* in = job_.run.in;
    const auto read = [&](bool aligned) {
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const int row = first_row(thread, pass) + i;
        if (is_live(thread, row)) state.weights[i].read(in + element(thread, row) * kFrom, aligned);
      }
    };
    state.weights = {};
    Octet<kFrom>::is_aligned(in) ? read(true) : read(false);
    state.chains = {};
  }

  WEIGHTSYNC_DEVICE void accumulate(State& state, int thread, int pass, int first_k,
                                    int depth) const {
    const auto step = [&](int k) {
      const std::array right{shared_.right[first_k + k][0][thread % kWarp],
                             shared_.right[first_k + k][1][thread % kWarp]};
      WEIGHTSYNC_UNROLL
      for (int quad = 0; quad < kRows / 4; ++quad) {
        const Quad left = shared_.left[first_k + k][first_row(thread, pass) / 4 + quad];
        WEIGHTSYNC_UNROLL
        for (int i = 0; i < 4 * kOctet; ++i) {
          uint32_t& chain = state.chains[quad * 4 + i / kOctet].registers[i % kOctet];
          chain = multiply_add(left[i / kOctet], right[i / 4 % 2][i % 4], chain);
        }
      }
    };
    int k = 0;
    for (; k + 4 <= depth; k += 4) {
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < 4; ++i) step(k + i);
    }
    for (; k < depth; ++k) step(k);
  }

  WEIGHTSYNC_DEVICE void finish(State& state, int thread, int pass) const {
    const Run run = job_.run;
    const auto scale = std::bit_cast<uint32_t>(job_.update.scale);
    WEIGHTSYNC_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int row = first_row(thread, pass) + i;
      if (!is_live(thread, row)) continue;
      Octet<4> merged = widened(state.weights[i], run.from);
      WEIGHTSYNC_UNROLL
      for (int j = 0; j < kOctet; ++j)
        merged.set(j, multiply_add(scale, state.chains[i][j], merged[j]));
      const Octet<kTo> out = rounded<kTo>(merged, run.to, state.stat.peak);
      out.write(run.out + element(thread, row) * kTo, Octet<kTo>::is_aligned(run.out));
      const uint32_t word = static_cast<uint32_t>(first_word(row)) % uint32_t{kDigestBlock};
      digest(out, word + thread % kWarp * kOctet * kWords, shared_.multipliers[row].data(),
             state.stat.sum);
    }
  }

  MergeShared& shared_;
  const Job& job_;
  int64_t stride_;
  int64_t row_;  // of the tile's corner, in the weight
  int64_t column_;
  int64_t skipped_;  // the index of the tile's corner in the run
  int rows_;
  int columns_;
};

}  // namespace weightsync::cuda
