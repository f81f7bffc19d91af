#include "sync/tensor/layout.h"

#include <random>

#include "sync/base/json.h"

namespace weightsync {
namespace {

using Key = std::tuple<size_t, const Shape&, const Shape&>;

Key key_of(size_t tensor, const Region& region) {
  return {tensor, region.offsets, region.extents};
}

}  // namespace

Layout whole_layout(const Manifest& tensors, size_t workers) {
  return with_whole_tensors(Layout(workers), tensors, 0);
}

Layout with_whole_tensors(Layout layout, const Manifest& tensors, size_t declared) {
  for (std::vector<Slice>& slots : layout) {
    std::erase_if(slots, [&](const Slice& slice) { return slice.tensor >= declared; });
    for (size_t i = declared; i < tensors.size(); ++i)
      slots.push_back({i, whole_of(tensors[i].shape)});
  }
  return layout;
}

Json layout_json(const Layout& layout, const Manifest& tensors) {
  Json workers = Json::array();
  for (const std::vector<Slice>& slots : layout) {
    Json& numbers = workers.emplace_back(Json::array());
    for (const auto& [tensor, region] : slots) {
      const bool is_sliced = region.extents != tensors[tensor].shape;
      numbers.push_back(2 * tensor + (is_sliced ? 1 : 0));
      for (size_t d = 0; is_sliced && d < region.extents.size(); ++d) {
        numbers.push_back(region.offsets[d]);
        numbers.push_back(region.extents[d]);
      }
    }
  }
  return workers;
}

Layout layout_from(const Json& json, const Manifest& tensors) {
  Layout layout;
  for (const Json& numbers : json) {
    std::vector<Slice>& slots = layout.emplace_back();
    for (size_t next = 0; next < numbers.size();) {
      const size_t code = numbers.at(next++);
      const size_t tensor = code / 2;
      if (tensor >= tensors.size()) throw Error("a slot belongs to no tensor");
      const Shape& shape = tensors[tensor].shape;
      Region& region = slots.emplace_back(Slice{tensor, whole_of(shape)}).region;
      for (size_t d = 0; code % 2 != 0 && d < shape.size(); ++d) {
        region.offsets[d] = numbers.at(next++);
        region.extents[d] = numbers.at(next++);
      }
      if (!fits(region, shape)) throw Error(cat("a slot lies outside ", tensors[tensor].name()));
    }
    slots.shrink_to_fit();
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

SliceSums::SliceSums(const Layout& layout) : first_replicas_(layout.size()) {
  std::map<Key, FirstReplica> first;
  for (uint32_t worker = 0; worker < layout.size(); ++worker) {
    for (uint32_t slot = 0; slot < layout[worker].size(); ++slot) {
      const auto& [tensor, region] = layout[worker][slot];
      const FirstReplica own{static_cast<uint32_t>(tensor), worker, slot};
      first_replicas_[worker].push_back(first.emplace(key_of(tensor, region), own).first->second);
    }
  }
}

std::vector<DigestSum> SliceSums::combine(size_t tensors,
                                          const std::vector<std::vector<DigestSum>>& sums) const {
  std::vector<DigestSum> totals(tensors);
  std::vector<size_t> diverged;
  for (size_t worker = 0; worker < first_replicas_.size(); ++worker) {
    for (size_t slot = 0; slot < first_replicas_[worker].size(); ++slot) {
      const FirstReplica& first = first_replicas_[worker][slot];
      const DigestSum& sum = sums.at(worker).at(slot);
      if (first.worker == worker && first.slot == slot) totals[first.tensor] += sum;
      if (sums[first.worker][first.slot] != sum) diverged.push_back(first.tensor);
    }
  }
  std::random_device random;
  for (const size_t tensor : diverged)
    std::ranges::generate(totals[tensor].lanes, std::ref(random));
  return totals;
}

}  // namespace weightsync
