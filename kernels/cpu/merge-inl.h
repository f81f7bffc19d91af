// The LoRA merge on vectors. Highway compiles this header once for each instruction set.
//
// A strip of six rows is multiplied out, a register tile at a time, into a buffer that stays in
// cache. Meanwhile the strip's weights are prefetched, and the fused cast then adds the two.
#if defined(WEIGHTSYNC_MERGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_MERGE_INL_H
#undef WEIGHTSYNC_MERGE_INL_H
#else
#define WEIGHTSYNC_MERGE_INL_H
#endif

#include <memory>

#include "kernels/cpu/cast-inl.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::cpu::HWY_NAMESPACE {

constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;  // AVX2 has half the registers
constexpr int64_t kTileColumns = kTileVectors * kLanes;
/// Floats of the right factor to pack at a time, so that they stay in L2.
constexpr int64_t kPackedFloats = 64 << 10;
constexpr int64_t kMostColumns = 2048;

/// Copies `count` values of a row to fp32, and pads them with zeros to `width`.
HWY_INLINE void pack_row(const Matrix& matrix, int64_t row, int64_t column, int64_t count,
                         int64_t width, float* out) {
  if (matrix.dtype == DType::kF32 && matrix.column_stride == 1) {
    const std::byte* in = matrix.data + 4 * (row * matrix.row_stride + column);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes)
      hn::StoreU(load_floats<DType::kF32>(in + 4 * i), kFloats, out + i);
    for (; i < count; ++i) out[i] = scalar::read<float>(in, i);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = matrix.at(row, column + i);
  }
  std::fill(out + count, out + width, 0.0F);
}

/// `left` is [kTileRows, rank] and `right` [rank, kTileColumns].
HWY_INLINE void multiply_tile(const float* left, const float* right, int64_t rank, float* out,
                              int64_t out_stride) {
  Floats chains[kTileRows][kTileVectors];
#pragma GCC unroll 24
  for (int64_t i = 0; i < kTileRows * kTileVectors; ++i)
    chains[i / kTileVectors][i % kTileVectors] = hn::Zero(kFloats);
#pragma GCC unroll 4
  for (int64_t k = 0; k < rank; ++k) {
    Floats columns[kTileVectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < kTileVectors; ++v)
      columns[v] = hn::Load(kFloats, right + k * kTileColumns + v * kLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      const Floats factor = hn::Set(kFloats, left[i * rank + k]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kTileVectors; ++v)
        chains[i][v] = hn::MulAdd(factor, columns[v], chains[i][v]);
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < kTileRows * kTileVectors; ++i) {
    hn::Store(chains[i / kTileVectors][i % kTileVectors], kFloats,
              out + i / kTileVectors * out_stride + i % kTileVectors * kLanes);
  }
}

/// The address of a strip's weights. The run's first and last rows may be partial, so this can
/// point outside the run, and is used only to prefetch.
struct Weights {
  uintptr_t address;
  int64_t row_bytes;
};

template <int64_t kTileBytes>
HWY_NOINLINE void multiply_strip(const float* left, const float* right, int64_t rank, int64_t tiles,
                                 const Weights& weights, float* out) {
  for (int64_t tile = 0; tile < tiles; ++tile) {
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      const uintptr_t row = weights.address + i * weights.row_bytes + tile * kTileBytes;
      for (int64_t line = 0; line < kTileBytes; line += kCacheLine) {
        __builtin_prefetch(std::bit_cast<const void*>(row + line), 0, 2);
      }
    }
    multiply_tile(left, right + tile * rank * kTileColumns, rank, out + tile * kTileColumns,
                  tiles * kTileColumns);
  }
}

template <DType kFrom, DType kTo>
TensorStats merge(const Run& run, const LowRank& update) {
  const int64_t rank = update.rank;
  const int64_t columns = update.columns;
  const int64_t end = run.first + run.count;
  const int64_t end_row = (end + columns - 1) / columns;
  // A multiple of 64 columns, so that a band never ends inside a line of streamed output.
  const int64_t band = std::clamp<int64_t>(kPackedFloats / std::max<int64_t>(rank, 1) / 64 * 64, 64,
                                           std::min(kMostColumns, (columns + 63) / 64 * 64));

  const auto scratch = std::make_unique_for_overwrite<float[]>((rank + kTileRows) * band +
                                                               kTileRows * rank + kLanes);
  float* right = scratch.get() + (-reinterpret_cast<uintptr_t>(scratch.get()) % kVectorBytes) / 4;
  float* chains = right + rank * band;
  float* left = chains + kTileRows * band;

  Writer<kFrom, kTo, true> writer(run, update.scale);
  for (int64_t column = 0; column < columns; column += band) {
    const int64_t width = std::min(band, columns - column);
    const int64_t tiles = (width + kTileColumns - 1) / kTileColumns;
    for (int64_t k = 0; k < rank; ++k) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        pack_row(update.right, k, column + tile * kTileColumns,
                 std::min(kTileColumns, width - tile * kTileColumns), kTileColumns,
                 right + (tile * rank + k) * kTileColumns);
      }
    }
    for (int64_t row = run.first / columns; row < end_row; row += kTileRows) {
      const int64_t rows = std::min(kTileRows, end_row - row);
      for (int64_t i = 0; i < kTileRows; ++i)
        pack_row(update.left, row + i, 0, i < rows ? rank : 0, rank, left + i * rank);
      const Weights weights{
          reinterpret_cast<uintptr_t>(run.in) + (row * columns + column - run.first) * kSize<kFrom>,
          columns * kSize<kFrom>};
      multiply_strip<kTileColumns * kSize<kFrom>>(left, right, rank, tiles, weights, chains);
      // If the tiles cover whole rows exactly, the strip is contiguous in the chains and the
      // tensor.
      const int64_t joined = tiles * kTileColumns == columns && width == columns ? rows : 1;
      for (int64_t i = 0; i < rows; i += joined) {
        const int64_t start = (row + i) * columns + column;
        const int64_t from = std::max(start, run.first);
        const int64_t to = std::min(start + joined * width, end);
        if (from < to) writer.write(from, to, chains + i * tiles * kTileColumns + (from - start));
      }
    }
  }
  return writer.finish();
}

}  // namespace weightsync::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
