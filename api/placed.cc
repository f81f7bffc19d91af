#include "api/placed.h"

#include "sync/base/error.h"

namespace weightsync {
namespace {

TensorView view_of(const Slot& slot, const Region& region) {
  if (!slot.dtype || !exists(*slot.dtype))
    throw Error(cat("a slot of ", slot.name, " needs a dtype"));
  server_side::require_inside({{{{slot.name}, slot.shape}}, {region}});
  TensorView view =
      TensorView::contiguous(static_cast<std::byte*>(slot.address), *slot.dtype, region.extents);
  if (slot.device.is_gpu()) view.device = slot.device;
  if (slot.strides.empty()) return view;
  if (slot.strides.size() != region.extents.size()) {
    throw Error(cat(slot.name, " has the strides ", to_string(slot.strides), ", but ",
                    region.extents.size(), " dimensions"));
  }
  view.strides = slot.strides;
  return view;
}

}  // namespace

Placed::Placed(const std::vector<Slot>& slots) {
  std::multimap<const void*, size_t> by_address;
  for (const Slot& slot : slots) {
    const Region region = slot.region.value_or(whole_of(slot.shape));
    const TensorView view = view_of(slot, region);
    const auto [begin, end] = by_address.equal_range(slot.address);
    const auto tied = std::find_if(begin, end, [&](const auto& entry) {
      const size_t i = entry.second;
      return views[i] == view && slot_regions.regions[i] == region &&
             slot_regions.tensors[i].shape == slot.shape;
    });
    positions.push_back(tied != end ? tied->second : views.size());
    if (tied != end) {
      slot_regions.tensors[tied->second].names.push_back(slot.name);
      continue;
    }
    if (view.count() > 0) by_address.emplace(slot.address, views.size());
    slot_regions.tensors.push_back({{slot.name}, slot.shape, view.dtype, Role::kUnknown});
    slot_regions.regions.push_back(region);
    views.push_back(view);
  }
}

}  // namespace weightsync
