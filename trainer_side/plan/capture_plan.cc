#include "trainer_side/plan/capture_plan.h"

#include <functional>
#include <utility>

#include "sync/base/memory.h"

namespace weightsync::trainer_side {
namespace {

Piece whole_piece(const Form& form, size_t target) {
  return {.tensor = target, .length = form.manifest[target].count()};
}

// `place` sets where each piece is captured, in the order of the capture. Before that, `trim` may
// cut its patch down, or leave it with no elements.
Order make_order(const Model& model, const SharedForm& form, const Deal& deal, int rank,
                 Form::Break begin, Form::Break end, const std::function<void(Piece&)>& place,
                 const std::function<void(Patch&)>& trim = nullptr) {
  Order order{form, begin, end};
  order.pieces.resize(order.targets());
  for (size_t i = begin.source; i < end.source; ++i) {
    const Share share = deal.piece(i, rank);
    std::vector<Patch>& patches = order.patches.emplace_back();
    int64_t& floor = order.floors.emplace_back(INT64_MAX);
    const auto add = [&](Piece& piece) {
      if (form->manifest[piece.tensor].is_kept) return;
      place(piece);
      floor = std::min(floor, piece.at);
      order.pieces[piece.tensor - begin.target].push_back(piece);
    };
    for (const auto& [target, move] : form->uses[i]) {
      for (Patch& patch : patches_of(model.tensors[i].info.shape, share, move, target)) {
        if (trim) trim(patch);
        if (!trim || patch.piece.count() > 0) add(patches.emplace_back(patch).piece);
      }
      // Every rank comes to know all scales.
      if (form->has_scales(target) && order.pieces[target + 1 - begin.target].empty() &&
          deal.takes_turn(target / 2, rank)) {
        Piece scales = whole_piece(*form, target + 1);
        add(scales);
      }
    }
  }
  return order;
}

void end_floors(Order& order, int64_t size) {
  order.floors.push_back(std::max<int64_t>(size, 1));
  for (size_t i = order.floors.size() - 1; i-- > 0;)
    order.floors[i] = std::min(order.floors[i], order.floors[i + 1]);
}

// Once all ranks have written a tensor's many small pieces, one can hand it on in one.
void hand_on_whole(Order& order, const Model& model, const Deal& deal, int rank,
                   std::span<const int64_t> places) {
  const Form& form = *order.form;
  size_t turn = 0;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const ModelTensor& source = model.tensors[i];
    for (const auto& [target, move] : form.uses[i]) {
      const bool is_plain = source.sharding.splits.empty() &&
                            (move == nullptr || keeps_order(source.info.shape, *move));
      if (is_plain || form.manifest[target].is_kept) continue;
      Piece whole = whole_piece(form, target);
      whole.at = places[target];
      order.pieces[target].assign(deal.takes_turn(turn++, rank) ? 1 : 0, whole);
    }
  }
}

// For each tensor, the range that this rank's pieces make up, if they leave no gap.
std::vector<Range> unbroken_ranges(const Model& model, const SharedForm& form, const Deal& deal,
                                   int rank) {
  std::vector<Range> ranges;
  const Order unplaced =
      make_order(model, form, deal, rank, {}, form->breaks.back(), [](Piece&) {});
  for (const auto& pieces : unplaced.pieces) {
    Range range{INT64_MAX, 0};
    int64_t end = 0;
    for (const Piece& piece : pieces) {
      range = {std::min(range.first, piece.first), range.count + piece.count()};
      end = std::max(end, piece.end());
    }
    ranges.push_back(range.count == end - range.first ? range : Range());
  }
  return ranges;
}

// A piece is as far from a cache line as in a whole, aligned tensor.
void pack(const Form& form, Piece& piece, int64_t& size) {
  const int64_t each = size_of(form.manifest[piece.tensor].dtype);
  piece.at = size + piece.first * each % kAlignment;
  piece.at_pitch = piece.length;
  size = align_up(piece.at + piece.count() * each);
}

// The rows of a patch, or the blocks of a flat one, that begin within `wanted` of its elements.
Patch part_within(const Patch& patch, const Range& wanted) {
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

Order packed_order(const Model& model, const SharedForm& form, const Deal& deal, int rank,
                   int64_t& size) {
  const std::vector<Range> ranges = unbroken_ranges(model, form, deal, rank);
  std::map<size_t, Piece> joined;
  Order order = make_order(model, form, deal, rank, {}, form->breaks.back(), [&](Piece& piece) {
    const int64_t each = size_of(form->manifest[piece.tensor].dtype);
    const Range& range = ranges[piece.tensor];
    if (range.count == 0) return pack(*form, piece, size);
    const auto [whole, is_new] =
        joined.try_emplace(piece.tensor, Piece{piece.tensor, range.first, 1, range.count});
    if (is_new) pack(*form, whole->second, size);
    piece.at = whole->second.at + (piece.first - range.first) * each;
    piece.at_pitch = piece.pitch;
  });
  for (const auto& [target, whole] : joined) order.pieces[target] = {whole};
  return order;
}

}  // namespace

Order order_within(const Model& model, const SharedForm& form, const Deal& deal, int rank,
                   Form::Break begin, Form::Break end, std::span<const int64_t> places) {
  return make_order(model, form, deal, rank, begin, end, [&](Piece& piece) {
    piece.at = places[piece.tensor - begin.target] +
               piece.first * size_of(form->manifest[piece.tensor].dtype);
    piece.at_pitch = piece.pitch;
  });
}

Order order_for_bucket(const Model& model, const SharedForm& form, const Deal& deal, int rank,
                       Form::Break begin, Form::Break end, Fraction fraction, int64_t floor) {
  int64_t total = 0;
  const auto count = [&](const Patch& patch) { total += patch.piece.count(); };
  if (fraction.count > 1) make_order(model, form, deal, rank, begin, end, [](Piece&) {}, count);
  const int64_t each = (total + fraction.count - 1) / fraction.count;
  Range wanted{each * fraction.index, each};
  const auto trim = [&](Patch& patch) {
    if (fraction.count == 1) return;
    const int64_t elements = patch.piece.count();
    patch = part_within(patch, wanted);
    wanted.first -= elements;
  };
  Order order = make_order(
      model, form, deal, rank, begin, end, [&](Piece& piece) { pack(*form, piece, floor); }, trim);
  end_floors(order, floor);
  return order;
}

Order order_for_snapshot(const Model& model, const SharedForm& form, const Deal& deal, int rank,
                         bool is_shared) {
  int64_t size = 0;
  Order order;
  if (is_shared) {
    std::vector<int64_t> places;
    for (const TensorInfo& info : form->manifest)
      places.push_back(std::exchange(size, align_up(size + (info.is_kept ? 0 : info.bytes()))));
    order = order_within(model, form, deal, rank, {}, form->breaks.back(), places);
    // On a GPU, a rank hands its pieces on before the others have theirs.
    if (!model.device.is_gpu()) hand_on_whole(order, model, deal, rank, places);
  } else {
    order = packed_order(model, form, deal, rank, size);
  }
  end_floors(order, size);
  return order;
}

}  // namespace weightsync::trainer_side
