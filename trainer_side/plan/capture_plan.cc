#include "trainer_side/plan/capture_plan.h"

#include <functional>
#include <utility>

#include "sync/base/memory.h"

namespace weightsync::trainer_side {
namespace {

OutputRange whole_output(const VersionSchema& schema, size_t target) {
  return {.tensor = target, .length = schema.manifest[target].count()};
}

// Lists this rank's copy regions and output ranges between two boundaries. `place` sets each output
// range's offset, and is called in capture order. Before that, `trim` may shrink or empty the
// region.
CapturePlan make_plan(const Model& model, const SharedSchema& schema,
                      const ShardAssignment& assignment, int rank, VersionSchema::Boundary begin,
                      VersionSchema::Boundary end, const std::function<void(OutputRange&)>& place,
                      const std::function<void(CopyRegion&)>& trim = nullptr) {
  CapturePlan plan{schema, begin, end};
  plan.outputs.resize(plan.targets());
  for (size_t i = begin.source; i < end.source; ++i) {
    const Shard shard = assignment.assigned_shard(i, rank);
    std::vector<CopyRegion>& regions = plan.regions.emplace_back();
    int64_t& lowest = plan.min_offsets.emplace_back(INT64_MAX);
    const auto add = [&](OutputRange& output) {
      if (schema->manifest[output.tensor].is_kept) return;
      place(output);
      lowest = std::min(lowest, output.at);
      plan.outputs[output.tensor - begin.target].push_back(output);
    };
    for (const auto& [target, move] : schema->uses[i]) {
      for (CopyRegion& region : regions_of(model.tensors[i].info.shape, shard, move, target)) {
        if (trim) trim(region);
        if (!trim || region.output.count() > 0) add(regions.emplace_back(region).output);
      }
      // Every rank learns all scales, so the ranks take turns to write them.
      if (schema->has_scales(target) && plan.outputs[target + 1 - begin.target].empty() &&
          assignment.takes_turn(target / 2, rank)) {
        OutputRange scales = whole_output(*schema, target + 1);
        add(scales);
      }
    }
  }
  return plan;
}

// Only one rank writes a tensor's FP8 scales, so they are for all workers.
void set_destinations(CapturePlan& plan, const ShardAssignment& assignment, int rank) {
  if (!assignment.has_copies()) return;
  plan.destinations = std::make_shared<std::set<ReplicaDestinations>>();
  for (size_t i = plan.begin.source; i < plan.end.source; ++i) {
    const std::optional<ReplicaDestinations> found = assignment.destinations(i, rank);
    if (!found) continue;
    const ReplicaDestinations* destinations = &*plan.destinations->insert(*found).first;
    for (const VersionSchema::Use& use : plan.schema->uses[i]) {
      for (OutputRange& output : plan.outputs[use.target - plan.begin.target])
        output.destinations = destinations;
    }
  }
}

// Appends the total size, and lowers each offset to the minimum of all that follow it.
void finish_offsets(CapturePlan& plan, int64_t size) {
  plan.min_offsets.push_back(std::max<int64_t>(size, 1));
  for (size_t i = plan.min_offsets.size() - 1; i-- > 0;)
    plan.min_offsets[i] = std::min(plan.min_offsets[i], plan.min_offsets[i + 1]);
}

// In a shared snapshot, several ranks may write a tensor in many small ranges. Once they have, one
// rank can send the whole tensor as a single range.
void send_whole_tensors(CapturePlan& plan, const Model& model, const ShardAssignment& assignment,
                        int rank, std::span<const int64_t> places) {
  const VersionSchema& schema = *plan.schema;
  size_t turn = 0;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const ModelTensor& source = model.tensors[i];
    for (const auto& [target, move] : schema.uses[i]) {
      const bool is_plain = !source.sharding.may_have_boxes() &&
                            (move == nullptr || keeps_order(source.info.shape, *move));
      if (is_plain || schema.manifest[target].is_kept) continue;
      OutputRange whole = whole_output(schema, target);
      whole.at = places[target];
      plan.outputs[target].assign(assignment.takes_turn(turn++, rank) ? 1 : 0, whole);
    }
  }
}

// For each of the version's tensors, returns the one range that this rank's outputs make up, or an
// empty range if they leave a gap.
std::vector<Range> unbroken_ranges(const Model& model, const SharedSchema& schema,
                                   const ShardAssignment& assignment, int rank) {
  std::vector<Range> ranges;
  const CapturePlan unplaced = make_plan(model, schema, assignment, rank, {},
                                         schema->boundaries.back(), [](OutputRange&) {});
  for (const auto& outputs : unplaced.outputs) {
    Range range{INT64_MAX, 0};
    int64_t end = 0;
    for (const OutputRange& output : outputs) {
      range = {std::min(range.first, output.first), range.count + output.count()};
      end = std::max(end, output.end());
    }
    ranges.push_back(range.count == end - range.first ? range : Range());
  }
  return ranges;
}

// Appends `output` to a buffer of `size` bytes, which grows. The output keeps the offset within a
// cache line that it would have in a whole, aligned tensor.
void pack(const VersionSchema& schema, OutputRange& output, int64_t& size) {
  const int64_t each = size_of(schema.manifest[output.tensor].dtype);
  output.at = size + output.first * each % kAlignment;
  output.at_pitch = output.length;
  size = align_up(output.at + output.count() * each);
}

// Returns the rows of `region`, or the blocks of a flat region, that begin within `wanted`. That
// range counts the region's own elements.
CopyRegion part_within(const CopyRegion& region, const Range& wanted) {
  constexpr int64_t kBlock = 1024;
  const bool by_rows = region.rows() > 1;
  const auto edge = [&](int64_t at) {
    const int64_t unit = by_rows ? region.width() : kBlock;
    const int64_t units = (std::max<int64_t>(at, 0) + unit - 1) / unit;
    return by_rows ? std::min(units, region.rows()) : std::min(units * unit, region.width());
  };
  const Range part{edge(wanted.first), edge(wanted.end()) - edge(wanted.first)};
  return by_rows ? region.part(part, {0, region.width()}, 0) : region.part({0, 1}, part, 0);
}

// Plans a snapshot that holds only this rank's outputs. A tensor's outputs are joined into one
// range if they leave no gap. `size` grows to the snapshot's size.
CapturePlan packed_plan(const Model& model, const SharedSchema& schema,
                        const ShardAssignment& assignment, int rank, int64_t& size) {
  const std::vector<Range> ranges = unbroken_ranges(model, schema, assignment, rank);
  std::map<size_t, OutputRange> joined;
  CapturePlan plan = make_plan(
      model, schema, assignment, rank, {}, schema->boundaries.back(), [&](OutputRange& output) {
        const int64_t each = size_of(schema->manifest[output.tensor].dtype);
        const Range& range = ranges[output.tensor];
        if (range.count == 0) return pack(*schema, output, size);
        const auto [whole, is_new] = joined.try_emplace(
            output.tensor, OutputRange{output.tensor, range.first, 1, range.count});
        if (is_new) pack(*schema, whole->second, size);
        output.at = whole->second.at + (output.first - range.first) * each;
        output.at_pitch = output.pitch;
      });
  for (const auto& [target, whole] : joined) plan.outputs[target] = {whole};
  return plan;
}

}  // namespace

// The sources between two boundaries form a group, so that all of a rank's outputs in one tensor
// have the same destinations. A kept tensor is only hashed, and needs no copy.
ShardAssignment with_copies(ShardAssignment spread, const VersionSchema& schema,
                            const Colocation& colocation) {
  std::vector<Range> groups;
  for (size_t i = 1; i < schema.boundaries.size(); ++i) {
    const auto& [begin, end] = std::tie(schema.boundaries[i - 1], schema.boundaries[i]);
    const auto targets =
        std::span(schema.manifest).subspan(begin.target, end.target - begin.target);
    if (begin.source == end.source || std::ranges::any_of(targets, &TensorInfo::is_kept)) continue;
    groups.push_back(
        {static_cast<int64_t>(begin.source), static_cast<int64_t>(end.source - begin.source)});
  }
  spread.add_copies(colocation, groups);
  return spread;
}

CapturePlan plan_within(const Model& model, const SharedSchema& schema,
                        const ShardAssignment& assignment, int rank, VersionSchema::Boundary begin,
                        VersionSchema::Boundary end, std::span<const int64_t> places) {
  return make_plan(model, schema, assignment, rank, begin, end, [&](OutputRange& output) {
    output.at = places[output.tensor - begin.target] +
                output.first * size_of(schema->manifest[output.tensor].dtype);
    output.at_pitch = output.pitch;
  });
}

std::vector<size_t> bucket_ends(const std::vector<int64_t>& sizes, int64_t limit) {
  std::vector<size_t> ends;
  int64_t free_bytes = -1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > free_bytes) {
      ends.emplace_back();
      free_bytes = limit;
    }
    ends.back() = i + 1;
    free_bytes -= sizes[i];
  }
  return ends;
}

CapturePlan plan_for_bucket(const Model& model, const SharedSchema& schema,
                            const ShardAssignment& assignment, int rank, const Bucket& bucket,
                            int64_t start) {
  const auto& [begin, end] = std::tie(bucket.begin, bucket.end);
  int64_t total = 0;
  const auto count = [&](const CopyRegion& region) { total += region.output.count(); };
  if (bucket.parts > 1)
    make_plan(model, schema, assignment, rank, begin, end, [](OutputRange&) {}, count);
  const int64_t each = (total + bucket.parts - 1) / bucket.parts;
  Range wanted{each * bucket.part, each};
  const auto trim = [&](CopyRegion& region) {
    if (bucket.parts == 1) return;
    const int64_t elements = region.output.count();
    region = part_within(region, wanted);
    wanted.first -= elements;
  };
  CapturePlan plan = make_plan(
      model, schema, assignment, rank, begin, end,
      [&](OutputRange& output) { pack(*schema, output, start); }, trim);
  set_destinations(plan, assignment, rank);
  finish_offsets(plan, start);
  return plan;
}

CapturePlan plan_for_snapshot(const Model& model, const SharedSchema& schema,
                              const ShardAssignment& assignment, int rank, bool is_shared) {
  int64_t size = 0;
  CapturePlan plan;
  if (is_shared) {
    std::vector<int64_t> places;
    for (const TensorInfo& info : schema->manifest)
      places.push_back(std::exchange(size, align_up(size + (info.is_kept ? 0 : info.bytes()))));
    plan = plan_within(model, schema, assignment, rank, {}, schema->boundaries.back(), places);
    // On a GPU, a rank sends its outputs before the other ranks have written theirs.
    if (!model.device.is_gpu()) send_whole_tensors(plan, model, assignment, rank, places);
  } else {
    plan = packed_plan(model, schema, assignment, rank, size);
  }
  set_destinations(plan, assignment, rank);
  finish_offsets(plan, size);
  return plan;
}

}  // namespace weightsync::trainer_side
