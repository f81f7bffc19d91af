#include "sync/tensor/layout.h"

#include "sync/base/json.h"
#include "sync/base/random_key.h"

namespace weightsync {
namespace {

using Key = std::tuple<size_t, const Shape&, const Shape&>;

Key key_of(size_t tensor, const Region& region) {
  return {tensor, region.offsets, region.extents};
}

}  // namespace

Layout whole_layout(const Manifest& tensors, size_t workers) {
  std::vector<Slice> slots(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) slots[i] = {i, whole_of(tensors[i].shape)};
  return {workers, slots};
}

Json layout_json(const Layout& layout, const Manifest& tensors) {
  Json workers = Json::array();
  for (const std::vector<Slice>& slots : layout) {
    Json& listed = workers.emplace_back(Json::array());
    for (const auto& [tensor, region] : slots) {
      listed.push_back(region.extents == tensors[tensor].shape
                           ? Json(tensor)
                           : Json::array({tensor, region.offsets, region.extents}));
    }
  }
  return workers;
}

Layout layout_from(const Json& json, const Manifest& tensors) {
  Layout layout;
  for (const Json& listed : json) {
    std::vector<Slice>& slots = layout.emplace_back();
    for (const Json& slot : listed) {
      const size_t tensor = slot.is_array() ? slot.at(0) : slot;
      if (tensor >= tensors.size()) throw Error("a slot belongs to no tensor");
      const Shape& shape = tensors[tensor].shape;
      slots.push_back({tensor, slot.is_array() ? Region{slot.at(1), slot.at(2)} : whole_of(shape)});
      if (!fits(slots.back().region, shape))
        throw Error(cat("a slot lies outside ", tensors[tensor].name()));
    }
  }
  if (layout.empty()) throw Error("the engine has no workers");
  return layout;
}

std::vector<size_t> leaders_among(const std::vector<Slice>& slots,
                                  const std::vector<size_t>& leaders) {
  std::map<Key, size_t> first;
  std::vector<size_t> found(slots.size());
  for (size_t i = 0; i < slots.size(); ++i)
    found[i] = first.emplace(key_of(leaders[slots[i].tensor], slots[i].region), i).first->second;
  return found;
}

std::vector<std::string> digests_across(const Layout& layout, const Manifest& tensors,
                                        const std::vector<std::vector<DigestSum>>& sums) {
  std::map<Key, DigestSum> seen;
  std::vector<DigestSum> totals(tensors.size());
  std::vector<size_t> diverged;
  for (size_t worker = 0; worker < layout.size(); ++worker) {
    for (size_t i = 0; i < layout[worker].size(); ++i) {
      const auto& [tensor, region] = layout[worker][i];
      const DigestSum& sum = sums.at(worker).at(i);
      const auto [first, is_new] = seen.emplace(key_of(tensor, region), sum);
      if (is_new) totals[tensor] += sum;
      if (first->second != sum) diverged.push_back(tensor);
    }
  }
  std::vector<std::string> digests = digests_from(tensors, totals);
  for (const size_t tensor : diverged) digests[tensor] = random_key();
  return digests;
}

}  // namespace weightsync
