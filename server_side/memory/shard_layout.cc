#include "server_side/memory/shard_layout.h"

#include <utility>

#include "sync/base/error.h"

namespace weightsync::server_side {
namespace {

struct OwnedRegion {
  Region region;
  size_t worker = 0;
};

int64_t common_count(const Region& a, const Region& b) {
  int64_t count = 1;
  for (size_t d = 0; d < a.offsets.size(); ++d) {
    const int64_t end = std::min(a.offsets[d] + a.extents[d], b.offsets[d] + b.extents[d]);
    count *= std::max<int64_t>(end - std::max(a.offsets[d], b.offsets[d]), 0);
  }
  return count;
}

// Whether the regions, which must be disjoint, cover all of `box`.
bool covers(const std::vector<OwnedRegion>& disjoint, const Region& box) {
  int64_t count = 0;
  for (const OwnedRegion& owned : disjoint) count += common_count(owned.region, box);
  return count == element_count(box.extents);
}

// Returns an element of `box` that no region covers, by bisection.
Shape first_uncovered(const std::vector<OwnedRegion>& disjoint, Region box) {
  for (size_t d = 0; d < box.offsets.size(); ++d) {
    while (box.extents[d] > 1) {
      const int64_t whole = box.extents[d];
      box.extents[d] = whole / 2;
      if (!covers(disjoint, box)) continue;
      box.offsets[d] += whole / 2;
      box.extents[d] = whole - whole / 2;
    }
  }
  return box.offsets;
}

class Coverage {
 public:
  explicit Coverage(size_t workers) : layout_(workers), has_several_workers_(workers > 1) {}

  void add(size_t worker, const TensorInfo& info, const Region& region) {
    const size_t tensor = find(worker, info, element_count(region.extents) == 0);
    layout_[worker].push_back({tensor, region});
    if (element_count(region.extents) == 0) return;
    for (OwnedRegion& other : owned_regions_[tensor]) {
      if (common_count(other.region, region) == 0) continue;
      if (other.region == region && std::exchange(other.worker, worker) != worker) return;
      throw Error(Error::kMismatch,
                  cat("the slots of ", info.name(), " overlap: ", to_string(other.region),
                      on(other.worker), " and ", to_string(region), on(worker)));
    }
    owned_regions_[tensor].push_back({region, worker});
  }

  /// Registers a tensor's names. Call it for the non-empty slots before any `add`, because an empty
  /// slot has no memory that would show which tensors it is tied to.
  void register_names(size_t worker, const TensorInfo& info) { find(worker, info, false); }

  std::pair<Manifest, Layout> finish() {
    check_names(tensors_);
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const Region whole = whole_of(tensors_[i].shape);
      if (covers(owned_regions_[i], whole)) continue;
      throw Error(Error::kMismatch,
                  cat("the slots of ", tensors_[i].name(), " ", to_string(whole.extents),
                      " leave a gap: none holds its element ",
                      to_string(first_uncovered(owned_regions_[i], whole))));
    }
    return {std::move(tensors_), std::move(layout_)};
  }

 private:
  std::string on(size_t worker) const {
    return has_several_workers_ ? cat(" on worker ", worker) : "";
  }

  size_t find(size_t worker, const TensorInfo& info, bool is_empty) {
    const auto known = std::ranges::find_if(
        info.names, [&](const std::string& name) { return by_name_.contains(name); });
    if (known == info.names.end()) {
      for (const std::string& name : info.names) by_name_[name] = {tensors_.size(), worker};
      tensors_.push_back(info);
      owned_regions_.emplace_back();
      return tensors_.size() - 1;
    }
    const auto [tensor, first_worker] = by_name_[*known];
    const TensorInfo& first = tensors_[tensor];
    if (first.shape != info.shape || first.dtype != info.dtype) {
      throw Error(Error::kMismatch,
                  cat(*known, " is ", name_of(first.dtype), " ", to_string(first.shape),
                      " in one slot", on(first_worker), " but ", name_of(info.dtype), " ",
                      to_string(info.shape), " in another", on(worker)));
    }
    const auto is_ours = [&](const std::string& name) {
      return std::ranges::find(first.names, name) != first.names.end();
    };
    if (!std::ranges::all_of(info.names, is_ours) ||
        (!is_empty && info.names.size() != first.names.size())) {
      throw Error(Error::kMismatch, cat(*known, " is tied to other tensors in one slot",
                                        on(first_worker), " than in another", on(worker)));
    }
    return tensor;
  }

  Manifest tensors_;
  Layout layout_;
  bool has_several_workers_;
  // Maps a name to its tensor's index, and to the first worker that declared it.
  std::map<std::string, std::pair<size_t, size_t>> by_name_;
  std::vector<std::vector<OwnedRegion>> owned_regions_;  // for each tensor, without replicas
};

}  // namespace

void require_inside(const SlotRegions& slot_regions) {
  for (size_t i = 0; i < slot_regions.tensors.size(); ++i) {
    const TensorInfo& info = slot_regions.tensors[i];
    const Region& region = slot_regions.regions[i];
    require_possible(info.shape, info.name());
    if (fits(region, info.shape)) continue;
    if (region.offsets.size() != info.shape.size() || region.extents.size() != info.shape.size()) {
      throw Error(Error::kMismatch,
                  cat("a slot of ", info.name(), " ", to_string(info.shape), " has the offsets ",
                      to_string(region.offsets), " and the extents ", to_string(region.extents),
                      ", but needs one of each for each dimension"));
    }
    throw Error(
        Error::kMismatch,
        cat("the slot ", to_string(region), " falls outside ", info.name(), " ",
            to_string(info.shape), ". Give the whole tensor's shape, and leave any padding out"));
  }
}

std::pair<Manifest, Layout> lay_out(const std::vector<SlotRegions>& workers) {
  Coverage coverage(workers.size());
  for (size_t worker = 0; worker < workers.size(); ++worker) {
    const auto& [tensors, regions] = workers[worker];
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (element_count(regions[i].extents) > 0 || tensors[i].count() == 0)
        coverage.register_names(worker, tensors[i]);
    }
  }
  for (size_t worker = 0; worker < workers.size(); ++worker) {
    const auto& [tensors, regions] = workers[worker];
    for (size_t i = 0; i < tensors.size(); ++i) coverage.add(worker, tensors[i], regions[i]);
  }
  return coverage.finish();
}

}  // namespace weightsync::server_side
