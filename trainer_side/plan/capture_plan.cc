#include "trainer_side/plan/capture_plan.h"

#include <functional>
#include <utility>

#include "sync/base/memory.h"

namespace weightsync::trainer_side {
namespace {

OutputRange whole_piece(const VersionSchema& schema, size_t target) {
  return {.tensor = target, .length = schema.manifest[target].count()};
}

// `place` sets where each piece is captured, in the order of the capture. Before that, `trim` may
// cut its patch down, or leave it with no elements.
CapturePlan make_order(const Model& model, const SharedSchema& schema,
                       const ShardAssignment& assignment, int rank, VersionSchema::Boundary begin,
                       VersionSchema::Boundary end, const std::function<void(OutputRange&)>& place,
                       const std::function<void(CopyRegion&)>& trim = nullptr) {
  CapturePlan order{schema, begin, end};
  order.pieces.resize(order.targets());
  for (size_t i = begin.source; i < end.source; ++i) {
    const Shard share = assignment.piece(i, rank);
    std::vector<CopyRegion>& patches = order.patches.emplace_back();
    int64_t& floor = order.floors.emplace_back(INT64_MAX);
    const auto add = [&](OutputRange& piece) {
      if (schema->manifest[piece.tensor].is_kept) return;
      place(piece);
      floor = std::min(floor, piece.at);
      order.pieces[piece.tensor - begin.target].push_back(piece);
    };
    for (const auto& [target, move] : schema->uses[i]) {
      for (CopyRegion& patch : patches_of(model.tensors[i].info.shape, share, move, target)) {
        if (trim) trim(patch);
        if (!trim || patch.piece.count() > 0) add(patches.emplace_back(patch).piece);
      }
      // Every rank comes to know all scales.
      if (schema->has_scales(target) && order.pieces[target + 1 - begin.target].empty() &&
          assignment.takes_turn(target / 2, rank)) {
        OutputRange scales = whole_piece(*schema, target + 1);
        add(scales);
      }
    }
  }
  return order;
}

void end_floors(CapturePlan& order, int64_t size) {
  order.floors.push_back(std::max<int64_t>(size, 1));
  for (size_t i = order.floors.size() - 1; i-- > 0;)
    order.floors[i] = std::min(order.floors[i], order.floors[i + 1]);
}

// Once all ranks have written a tensor's many small pieces, one can hand it on in one.
void hand_on_whole(CapturePlan& order, const Model& model, const ShardAssignment& assignment,
                   int rank, std::span<const int64_t> places) {
  const VersionSchema& schema = *order.schema;
  size_t turn = 0;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const ModelTensor& source = model.tensors[i];
    for (const auto& [target, move] : schema.uses[i]) {
      const bool is_plain = source.sharding.splits.empty() &&
                            (move == nullptr || keeps_order(source.info.shape, *move));
      if (is_plain || schema.manifest[target].is_kept) continue;
      OutputRange whole = whole_piece(schema, target);
      whole.at = places[target];
      order.pieces[target].assign(assignment.takes_turn(turn++, rank) ? 1 : 0, whole);
    }
  }
}

// For each tensor, the range that this rank's pieces make up, if they leave no gap.
std::vector<Range> unbroken_ranges(const Model& model, const SharedSchema& schema,
                                   const ShardAssignment& assignment, int rank) {
  std::vector<Range> ranges;
  const CapturePlan unplaced = make_order(model, schema, assignment, rank, {},
                                          schema->boundaries.back(), [](OutputRange&) {});
  for (const auto& pieces : unplaced.pieces) {
    Range range{INT64_MAX, 0};
    int64_t end = 0;
    for (const OutputRange& piece : pieces) {
      range = {std::min(range.first, piece.first), range.count + piece.count()};
      end = std::max(end, piece.end());
    }
    ranges.push_back(range.count == end - range.first ? range : Range());
  }
  return ranges;
}

// A piece is as far from a cache line as in a whole, aligned tensor.
void pack(const VersionSchema& schema, OutputRange& piece, int64_t& size) {
  const int64_t each = size_of(schema.manifest[piece.tensor].dtype);
  piece.at = size + piece.first * each % kAlignment;
  piece.at_pitch = piece.length;
  size = align_up(piece.at + piece.count() * each);
}

// The rows of a patch, or the blocks of a flat one, that begin within `wanted` of its elements.
CopyRegion part_within(const CopyRegion& patch, const Range& wanted) {
  constexpr int64_t kBlock = 1024;
  const bool by_rows = patch.rows() > 1;
  const auto edge = [&](int64_t at) {
    const int64_t unit = by_rows ? patch.width() : kBlock;
    const int64_t units = (std::max<int64_t>(at, 0) + unit - 1) / unit;
    return by_rows ? std::min(units, patch.rows()) : std::min(units * unit, patch.width());
  };
  const Range part{edge(wanted.first), edge(wanted.end()) - edge(wanted.first)};
  return by_rows ? patch.part(part, {0, patch.width()}, 0) : patch.part({0, 1}, part, 0);
}

CapturePlan packed_order(const Model& model, const SharedSchema& schema,
                         const ShardAssignment& assignment, int rank, int64_t& size) {
  const std::vector<Range> ranges = unbroken_ranges(model, schema, assignment, rank);
  std::map<size_t, OutputRange> joined;
  CapturePlan order = make_order(
      model, schema, assignment, rank, {}, schema->boundaries.back(), [&](OutputRange& piece) {
        const int64_t each = size_of(schema->manifest[piece.tensor].dtype);
        const Range& range = ranges[piece.tensor];
        if (range.count == 0) return pack(*schema, piece, size);
        const auto [whole, is_new] = joined.try_emplace(
            piece.tensor, OutputRange{piece.tensor, range.first, 1, range.count});
        if (is_new) pack(*schema, whole->second, size);
        piece.at = whole->second.at + (piece.first - range.first) * each;
        piece.at_pitch = piece.pitch;
      });
  for (const auto& [target, whole] : joined) order.pieces[target] = {whole};
  return order;
}

}  // namespace

CapturePlan plan_within(const Model& model, const SharedSchema& schema,
                        const ShardAssignment& assignment, int rank, VersionSchema::Boundary begin,
                        VersionSchema::Boundary end, std::span<const int64_t> places) {
  return make_order(model, schema, assignment, rank, begin, end, [&](OutputRange& piece) {
    piece.at = places[piece.tensor - begin.target] +
               piece.first * size_of(schema->manifest[piece.tensor].dtype);
    piece.at_pitch = piece.pitch;
  });
}

CapturePlan plan_for_bucket(const Model& model, const SharedSchema& schema,
                            const ShardAssignment& assignment, int rank,
                            VersionSchema::Boundary begin, VersionSchema::Boundary end,
                            Fraction fraction, int64_t floor) {
  int64_t total = 0;
  const auto count = [&](const CopyRegion& patch) { total += patch.piece.count(); };
  if (fraction.count > 1)
    make_order(model, schema, assignment, rank, begin, end, [](OutputRange&) {}, count);
  const int64_t each = (total + fraction.count - 1) / fraction.count;
  Range wanted{each * fraction.index, each};
  const auto trim = [&](CopyRegion& patch) {
    if (fraction.count == 1) return;
    const int64_t elements = patch.piece.count();
    patch = part_within(patch, wanted);
    wanted.first -= elements;
  };
  CapturePlan order = make_order(
      model, schema, assignment, rank, begin, end,
      [&](OutputRange& piece) { pack(*schema, piece, floor); }, trim);
  end_floors(order, floor);
  return order;
}

CapturePlan plan_for_snapshot(const Model& model, const SharedSchema& schema,
                              const ShardAssignment& assignment, int rank, bool is_shared) {
  int64_t size = 0;
  CapturePlan order;
  if (is_shared) {
    std::vector<int64_t> places;
    for (const TensorInfo& info : schema->manifest)
      places.push_back(std::exchange(size, align_up(size + (info.is_kept ? 0 : info.bytes()))));
    order = plan_within(model, schema, assignment, rank, {}, schema->boundaries.back(), places);
    // On a GPU, a rank hands its pieces on before the others have theirs.
    if (!model.device.is_gpu()) hand_on_whole(order, model, assignment, rank, places);
  } else {
    order = packed_order(model, schema, assignment, rank, size);
  }
  end_floors(order, size);
  return order;
}

}  // namespace weightsync::trainer_side
