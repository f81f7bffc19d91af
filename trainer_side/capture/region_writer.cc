#include "trainer_side/capture/region_writer.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kTransposedWidth = 256;  // so that a tile's lines are long too

// Where a flat patch is cut: at whole rows of the weight, or at whole bands of FP8 blocks.
int64_t length_from(const CopyRegion& patch, int64_t done, int64_t limit, int64_t columns,
                    const Blocks& blocks) {
  const int64_t band = blocks.height * blocks.columns;
  if (band == 0 || band > limit) {
    const int64_t unit = columns <= limit ? limit / columns * columns : limit;
    return unit - (patch.source.first + done) % unit;
  }
  const int64_t matrix = blocks.rows * blocks.columns;
  const int64_t within = (patch.piece.first + done) % matrix;
  if (within % band != 0) return std::min(band - within % band, matrix - within);
  const int64_t left = patch.piece.length - done;
  const int64_t length = std::min(limit / band * band, matrix - within);
  return length <= left || left < band ? length : left / band * band;
}

void cut(const CopyRegion& patch, const ModelTensor& tensor, const Blocks& blocks, int64_t size,
         int64_t limit, std::vector<CopyRegion>& parts) {
  if (patch.is_flat()) {
    const int64_t columns = tensor.adapters.empty() ? 1 : tensor.adapters.front().columns();
    for (int64_t done = 0; done < patch.width(); done += parts.back().width()) {
      const int64_t length = length_from(patch, done, limit, columns, blocks);
      parts.push_back(patch.part({0, 1}, {done, std::min(length, patch.width() - done)}, size));
    }
    return;
  }
  const int64_t widest =
      patch.transposed ? std::max(kTransposedWidth, limit / patch.rows()) : limit;
  const int64_t width = std::min({patch.width(), widest, limit});
  for (int64_t row = 0; row < patch.rows(); row += limit / width) {
    for (int64_t column = 0; column < patch.width(); column += width) {
      parts.push_back(patch.part({row, std::min(limit / width, patch.rows() - row)},
                                 {column, std::min(width, patch.width() - column)}, size));
    }
  }
}

void cut(Pass pass, const CopyRegion& patch, const ModelTensor& tensor, const VersionSchema& schema,
         int64_t limit, std::vector<CopyRegion>& parts) {
  if (pass == Pass::kNorms) return cut(patch, tensor, {}, 0, limit, parts);
  const size_t target = patch.piece.tensor;
  cut(patch, tensor, schema.blocks[target], size_of(schema.manifest[target].dtype), limit, parts);
}

Fp8Work fp8_work(const Workspace& space, size_t target) {
  const VersionSchema& schema = *space.window.order().schema;
  return {.peaks = space.peaks(space.window.rank()) + space.window.first_peak(target),
          .blocks = schema.blocks[target],
          .scale_dtype = schema.manifest[target + 1].dtype};
}

}  // namespace

std::vector<CopyRegion> patches_for(Pass pass, const LoraBatch& window, const LoraBatch::Job& job,
                                    int64_t limit) {
  const VersionSchema& schema = *window.order().schema;
  std::vector<CopyRegion> parts;
  if (pass == Pass::kNorms) {
    if (norm_bytes(*job.tensor, 1) == 0) return {};
    for (const CopyRegion& patch : patches_of(job.tensor->info.shape, job.piece))
      cut(pass, patch, *job.tensor, schema, limit, parts);
    return parts;
  }
  for (const CopyRegion& patch : job.patches) {
    if (pass == Pass::kCapture || schema.has_scales(patch.piece.tensor))
      cut(pass, patch, *job.tensor, schema, limit, parts);
  }
  return parts;
}

std::byte* RegionWriter::lines_of(const CopyRegion& patch, DType dtype) {
  std::byte* rows = merger_.produce(patch, dtype);
  if (!patch.transposed) return rows;
  std::byte* lines = kernels_.scratch(Kernels::kEven);
  kernels_.pack({rows, dtype, {patch.width(), patch.rows()}, {1, patch.width()}}, 0,
                patch.piece.count(), lines);
  return lines;
}

void RegionWriter::put(const OutputRange& piece, std::byte* packed, DType dtype) {
  const Run run{packed, dtype, nullptr, dtype, 0, piece.count()};
  kernels_.digest(run, piece.first, piece.gaps());
  if (schema_.manifest[piece.tensor].is_kept) return;
  kernels_.spread(packed,
                  {space_.place(piece), dtype, {piece.lines, piece.length}, {piece.at_pitch, 1}});
}

// Whole bands are measured while they are in cache anyway.
void RegionWriter::quantise(Pass pass, const CopyRegion& patch) {
  const OutputRange& piece = patch.piece;
  Fp8Work work = fp8_work(space_, piece.tensor);
  const bool is_own = patch.is_flat() && work.blocks.begins_band(piece.first) &&
                      work.blocks.begins_band(piece.end());
  if (pass == Pass::kPeaks && is_own) return;
  work.in = lines_of(patch, DType::kF32);
  work.out = kernels_.scratch(Kernels::kOdd);
  work.count = piece.count();
  work.index = piece.first;
  work.gaps = piece.gaps();
  if (pass == Pass::kPeaks || is_own) kernels_.run(work);
  if (pass == Pass::kPeaks) return;
  work.kind = Fp8Work::kQuantise;
  kernels_.run(work);
  put(piece, work.out, DType::kF8E4M3);
}

void RegionWriter::run(Pass pass, const CopyRegion& patch) {
  const OutputRange& piece = patch.piece;
  std::vector<CopyRegion> parts;
  if (pass == Pass::kNorms) {
    cut(pass, patch, *job_.tensor, schema_, kernels_.scratch_count(), parts);
    for (const CopyRegion& part : parts) merger_.measure(part);
    return;
  }
  const TensorInfo& target = schema_.manifest[piece.tensor];
  const bool has_scales = schema_.has_scales(piece.tensor);
  const bool is_direct = !has_scales && !target.is_kept && merger_.can_capture(patch);
  kernels_.aim(piece.tensor);
  if (is_direct && merger_.reads_in_place())
    return merger_.capture(patch, space_.place(piece), target.dtype);
  const int64_t room = kernels_.scratch_count() / (size_of(target.dtype) > 4 ? 2 : 1);
  cut(pass, patch, *job_.tensor, schema_, room, parts);
  for (const CopyRegion& part : parts) {
    if (is_direct) {
      merger_.capture(part, space_.place(part.piece), target.dtype);
    } else if (has_scales) {
      quantise(pass, part);
    } else {
      put(part.piece, lines_of(part, target.dtype), target.dtype);
    }
  }
}

void capture_scales(const Workspace& space, Kernels& kernels) {
  const CapturePlan& order = space.window.order();
  for (size_t target = space.window.begin().target; target < space.window.end().target; ++target) {
    if (!order.schema->has_scales(target)) continue;
    const TensorInfo& scales = order.schema->manifest[target + 1];
    const std::vector<OutputRange>& pieces = order.pieces[target + 1 - order.begin.target];
    if (scales.is_kept ? space.window.rank() != 0 : pieces.empty()) continue;
    kernels.aim(target + 1);
    for (int64_t done = 0; done < scales.count(); done += kernels.scratch_count()) {
      Fp8Work work = fp8_work(space, target);
      work.kind = Fp8Work::kScales;
      work.peaks += done;
      work.count = std::min(kernels.scratch_count(), scales.count() - done);
      work.out = kernels.scratch(Kernels::kInput);
      kernels.run(work);
      std::byte* out = scales.is_kept ? kernels.scratch(Kernels::kOutput)
                                      : space.place(pieces.front()) + done * size_of(scales.dtype);
      kernels.capture({work.out, DType::kF32, out, scales.dtype, done, work.count}, nullptr);
    }
  }
}

}  // namespace weightsync::trainer_side
