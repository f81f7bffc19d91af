#include "trainer_side/capture/region_writer.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kTransposedWidth = 256;  // so that a transposed tile's output lines are long too

// Returns the length of a flat region's next part, after `done` elements. Parts end at whole rows
// of the weight, or at whole bands (rows of FP8 blocks).
int64_t length_from(const CopyRegion& region, int64_t done, int64_t limit, int64_t columns,
                    const Blocks& blocks) {
  const int64_t band = blocks.height * blocks.columns;
  if (band == 0 || band > limit) {
    const int64_t unit = columns <= limit ? limit / columns * columns : limit;
    return unit - (region.source.first + done) % unit;
  }
  const int64_t matrix = blocks.rows * blocks.columns;
  const int64_t within = (region.output.first + done) % matrix;
  if (within % band != 0) return std::min(band - within % band, matrix - within);
  const int64_t left = region.output.length - done;
  const int64_t length = std::min(limit / band * band, matrix - within);
  return length <= left || left < band ? length : left / band * band;
}

// Splits `region` into parts of at most about `limit` elements. `size` is the bytes per output
// element.
void cut(const CopyRegion& region, const ModelTensor& tensor, const Blocks& blocks, int64_t size,
         int64_t limit, std::vector<CopyRegion>& parts) {
  if (region.is_flat()) {
    const int64_t columns = tensor.adapters.empty() ? 1 : tensor.adapters.front().columns();
    for (int64_t done = 0; done < region.width(); done += parts.back().width()) {
      const int64_t length = length_from(region, done, limit, columns, blocks);
      parts.push_back(region.part({0, 1}, {done, std::min(length, region.width() - done)}, size));
    }
    return;
  }
  const int64_t widest =
      region.transposed ? std::max(kTransposedWidth, limit / region.rows()) : limit;
  const int64_t width = std::min({region.width(), widest, limit});
  for (int64_t row = 0; row < region.rows(); row += limit / width) {
    for (int64_t column = 0; column < region.width(); column += width) {
      parts.push_back(region.part({row, std::min(limit / width, region.rows() - row)},
                                  {column, std::min(width, region.width() - column)}, size));
    }
  }
}

void cut(Pass pass, const CopyRegion& region, const ModelTensor& tensor,
         const VersionSchema& schema, int64_t limit, std::vector<CopyRegion>& parts) {
  if (pass == Pass::kNorms) return cut(region, tensor, {}, 0, limit, parts);
  const size_t target = region.output.tensor;
  cut(region, tensor, schema.blocks[target], size_of(schema.manifest[target].dtype), limit, parts);
}

Fp8Work fp8_work(const Workspace& space, size_t target) {
  const VersionSchema& schema = *space.batch.plan().schema;
  return {.peaks = space.peaks() + space.batch.first_peak(target),
          .blocks = schema.blocks[target],
          .scale_dtype = schema.manifest[target + 1].dtype};
}

}  // namespace

std::vector<CopyRegion> regions_for(Pass pass, const LoraBatch& batch, const LoraBatch::Job& job,
                                    int64_t limit) {
  const VersionSchema& schema = *batch.plan().schema;
  std::vector<CopyRegion> parts;
  if (pass == Pass::kNorms) {
    if (norm_bytes(*job.tensor, 1) == 0) return {};
    for (const CopyRegion& region : regions_of(job.tensor->info.shape, job.shard))
      cut(pass, region, *job.tensor, schema, limit, parts);
    return parts;
  }
  for (const CopyRegion& region : job.regions) {
    if (pass == Pass::kCapture || schema.has_scales(region.output.tensor))
      cut(pass, region, *job.tensor, schema, limit, parts);
  }
  return parts;
}

std::byte* RegionWriter::lines_of(const CopyRegion& region, DType dtype) {
  std::byte* rows = merger_.produce(region, dtype);
  if (!region.transposed) return rows;
  std::byte* lines = kernels_.scratch(Kernels::kEven);
  kernels_.pack({rows, dtype, {region.width(), region.rows()}, {1, region.width()}}, 0,
                region.output.count(), lines);
  return lines;
}

void RegionWriter::put(const OutputRange& output, std::byte* packed, DType dtype) {
  const Run run{packed, dtype, nullptr, dtype, 0, output.count()};
  kernels_.digest(run, output.first, output.gaps());
  if (schema_.manifest[output.tensor].is_kept) return;
  kernels_.spread(
      packed, {space_.place(output), dtype, {output.lines, output.length}, {output.at_pitch, 1}});
}

// A region of whole bands is measured in the capture pass, while it is in cache anyway. Other
// regions share blocks, so the peaks pass measures them first.
void RegionWriter::quantise(Pass pass, const CopyRegion& region) {
  const OutputRange& output = region.output;
  Fp8Work work = fp8_work(space_, output.tensor);
  const bool is_own = region.is_flat() && work.blocks.begins_band(output.first) &&
                      work.blocks.begins_band(output.end());
  if (pass == Pass::kPeaks && is_own) return;
  work.in = lines_of(region, DType::kF32);
  work.out = kernels_.scratch(Kernels::kOdd);
  work.count = output.count();
  work.index = output.first;
  work.gaps = output.gaps();
  if (pass == Pass::kPeaks || is_own) kernels_.run(work);
  if (pass == Pass::kPeaks) return;
  work.kind = Fp8Work::kQuantise;
  kernels_.run(work);
  put(output, work.out, DType::kF8E4M3);
}

// A region that needs no FP8 and no rearranging is merged straight into the snapshot. Any other is
// merged into scratch memory a part at a time, then quantised or transposed, digested and copied.
void RegionWriter::run(Pass pass, const CopyRegion& region) {
  const OutputRange& output = region.output;
  std::vector<CopyRegion> parts;
  if (pass == Pass::kNorms) {
    cut(pass, region, *job_.tensor, schema_, kernels_.scratch_count(), parts);
    for (const CopyRegion& part : parts) merger_.measure(part);
    return;
  }
  const TensorInfo& target = schema_.manifest[output.tensor];
  const bool has_scales = schema_.has_scales(output.tensor);
  const bool is_direct = !has_scales && !target.is_kept && merger_.can_capture(region);
  kernels_.select_target(output.tensor);
  if (is_direct && merger_.reads_in_place())
    return merger_.capture(region, space_.place(output), target.dtype);
  const int64_t capacity = kernels_.scratch_count() / (size_of(target.dtype) > 4 ? 2 : 1);
  cut(pass, region, *job_.tensor, schema_, capacity, parts);
  for (const CopyRegion& part : parts) {
    if (is_direct) {
      merger_.capture(part, space_.place(part.output), target.dtype);
    } else if (has_scales) {
      quantise(pass, part);
    } else {
      put(part.output, lines_of(part, target.dtype), target.dtype);
    }
  }
}

void capture_scales(const Workspace& space, Kernels& kernels) {
  const CapturePlan& plan = space.batch.plan();
  for (size_t target = space.batch.begin().target; target < space.batch.end().target; ++target) {
    if (!plan.schema->has_scales(target)) continue;
    const TensorInfo& scales = plan.schema->manifest[target + 1];
    const std::vector<OutputRange>& outputs = plan.outputs[target + 1 - plan.begin.target];
    if (scales.is_kept ? space.batch.rank() != 0 : outputs.empty()) continue;
    kernels.select_target(target + 1);
    for (int64_t done = 0; done < scales.count(); done += kernels.scratch_count()) {
      Fp8Work work = fp8_work(space, target);
      work.kind = Fp8Work::kScales;
      work.peaks += done;
      work.count = std::min(kernels.scratch_count(), scales.count() - done);
      work.out = kernels.scratch(Kernels::kInput);
      kernels.run(work);
      std::byte* out = scales.is_kept ? kernels.scratch(Kernels::kOutput)
                                      : space.place(outputs.front()) + done * size_of(scales.dtype);
      kernels.capture({work.out, DType::kF32, out, scales.dtype, done, work.count}, nullptr);
    }
  }
}

}  // namespace weightsync::trainer_side
