// The tiles for DoRA's steps. In kSquare, each thread sums up to kNormDepth elements of one line.
#pragma once

#include "kernels/cuda/element_tile.h"
#include "kernels/norms.h"

namespace weightsync::cuda {

constexpr int kNormDepth = 64;

constexpr int64_t square_tile_width(const NormWork& work) {
  return work.by_column ? kThreads : kThreads * kNormDepth;
}
constexpr int64_t square_tiles_across(const NormWork& work) {
  return (work.columns + square_tile_width(work) - 1) / square_tile_width(work);
}

constexpr uint32_t tiles_of(const NormWork& work) {
  if (work.kind != NormWork::kSquare) return (work.count + kElementTile - 1) / kElementTile;
  const int64_t height = work.by_column ? kNormDepth : 1;
  return (work.end_row() - work.first_row() + height - 1) / height * square_tiles_across(work);
}

template <typename Block>
WEIGHTSYNC_DEVICE void add_sum(Block& block, SquareSum& total, const SquareSum& part) {
  block.add(&total.high, part.high);
  block.add(&total.middle, part.middle);
  block.add(&total.low, part.low);
}

template <typename Block>
WEIGHTSYNC_DEVICE void square(Block& block, const NormWork& work, uint32_t tile, int thread) {
  const int64_t across = square_tiles_across(work);
  const int64_t row = work.first_row() + tile / across * (work.by_column ? kNormDepth : 1);
  const int64_t column = tile % across * square_tile_width(work) + thread;
  if (column >= work.columns) return;
  const int64_t step = work.by_column ? work.columns : kThreads;
  int64_t at = row * work.columns + column - work.first;
  int64_t end = std::min(at + kNormDepth * step, work.count);
  if (!work.by_column) end = std::min(end, at - column + work.columns);
  SquareSum sum;
  for (; at < end; at += step) {
    if (at >= 0) sum.add(load<float>(work.in + 4 * at));
  }
  add_sum(block, work.sums[work.by_column ? column : row], sum);
}

template <typename Block>
WEIGHTSYNC_DEVICE void run_tile(Block& block, const NormWork& work, uint32_t tile) {
  block.each([&](int thread) {
    if (work.kind == NormWork::kSquare) return square(block, work, tile, thread);
    for_each_element(tile, thread, work.count, [&](int64_t i) {
      const int64_t at = work.first + i;
      if (work.kind == NormWork::kAdd) {
        add_sum(block, work.sums[at], reinterpret_cast<const SquareSum*>(work.in)[i]);
      } else if (work.kind == NormWork::kGain) {
        const auto magnitude = std::bit_cast<float>(load_widened(work.in, work.dtype, i));
        work.gains[at] = static_cast<float>(magnitude / sqrt(work.sums[at].total()));
      } else {
        const int64_t line = work.by_column ? at % work.columns : at / work.columns;
        work.out[i] = load<float>(work.in + 4 * i) * work.gains[line];
      }
    });
  });
}

}  // namespace weightsync::cuda
