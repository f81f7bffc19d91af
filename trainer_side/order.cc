#include "trainer_side/order.h"

#include <functional>
#include <utility>

#include "sync/memory.h"

namespace weightsync::trainer_side {
namespace {

Piece whole_piece(const Form& form, size_t target) {
  return {.tensor = target, .length = form.manifest[target].count()};
}

// `place` sets where each piece is captured, in the order of the capture.
Order make_order(const Model& model, const SharedForm& form, const Deal& deal, int rank,
                 Form::Break begin, Form::Break end, const std::function<void(Piece&)>& place) {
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
      for (const Patch& patch : patches_of(model.tensors[i].info.shape, share, move, target))
        add(patches.emplace_back(patch).piece);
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
Order packed_order(const Model& model, const SharedForm& form, const Deal& deal, int rank,
                   int64_t& size) {
  const std::vector<Range> ranges = unbroken_ranges(model, form, deal, rank);
  std::map<size_t, Piece> joined;
  Order order = make_order(model, form, deal, rank, {}, form->breaks.back(), [&](Piece& piece) {
    const int64_t each = size_of(form->manifest[piece.tensor].dtype);
    const auto make_room = [&](Piece& packed) {
      packed.at = size + packed.first * each % kAlignment;
      packed.at_pitch = packed.length;
      size = align_up(packed.at + packed.count() * each);
    };
    const Range& range = ranges[piece.tensor];
    if (range.count == 0) return make_room(piece);
    const auto [whole, is_new] =
        joined.try_emplace(piece.tensor, Piece{piece.tensor, range.first, 1, range.count});
    if (is_new) make_room(whole->second);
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
