#include "server_side/swap/slots.h"

#include "kernels/cpu/parallel.h"
#include "server_side/memory/file_backed.h"
#include "server_side/memory/overlap.h"
#include "server_side/staging/host_edits.h"
#include "sync/gpu/usable_view.h"

namespace weightsync::server_side {
namespace {

void make_writable(const Manifest& slots, const SlotViews& views) {
  require_apart(slots, views);
  std::vector<std::pair<uintptr_t, size_t>> spans;
  std::vector<const TensorInfo*> owners;
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].device.is_gpu() || views[i].count() == 0) continue;
    spans.push_back(span_of(views[i]));
    owners.push_back(&slots[i]);
  }
  if (const std::optional<size_t> bad = first_unreadable(spans)) {
    throw Error(
        cat("a slot of ", owners[*bad]->name(),
            " is not all in host memory. Are its device, address, dtype and strides right?"));
  }
  detach_read_only(spans);
}

}  // namespace

Slots::Slots(const EngineModel& declared, const Gate& gate)
    : gate_(gate), manifest_(declared.slot_regions.tensors), hooks_(declared.hooks) {
  require_inside(declared.slot_regions);
  for (size_t i = 0; i < manifest_.size(); ++i) {
    const Region& region = declared.slot_regions.regions[i];
    region_maps_.emplace_back(manifest_[i].shape, region);
    are_whole_ = std::exchange(manifest_[i].shape, region.extents) == region.extents && are_whole_;
  }
  declared_ = manifest_;
  if (hooks_.loader) {
    device_ = hooks_.loader->device;
  } else {
    const SharedViews views = hooks_.locate(false);
    for (const TensorView& view : *views) {
      if (!device_.is_gpu()) device_ = view.device;
    }
    check(*views);
    if (declared.is_user_placed) make_writable(manifest_, *views);
  }
  if (!device_.is_gpu()) return;
  gpu_.emplace(device_.index, region_maps_);
  copier_.emplace(device_.index);
}

SharedViews Slots::locate() const {
  if (hooks_.loader) return share_views({});
  require_keepable(kept_);
  SharedViews all = locate_all();
  if (kept_.empty()) return all;
  if (all != all_views_) {
    std::vector<TensorView> views = *all;
    for (const size_t i : kept_) {
      views[i].shape = {0};
      views[i].strides = {1};
    }
    views_without_kept_ = share_views(std::move(views));
    all_views_ = all;
  }
  return views_without_kept_;
}

SharedViews Slots::locate_all() const {
  const Gate::State before = gate_.state();
  SharedViews views;
  was_recalled_ = false;
  try {
    views = hooks_.locate(before.closed);
  } catch (const std::exception&) {
    const bool has_served = before.has_pins || gate_.state().pin_count != before.pin_count;
    if (has_served && hooks_.last_known_views) views = hooks_.last_known_views();
    if (!views) throw;
    was_recalled_ = true;
  }
  views->check_once([&] { check(*views); });
  return views;
}

// Takes a hold both before and after, since a tensor may move while the others are being located.
Slots::HeldViews Slots::locate_held(bool with_kept) const {
  HeldViews held;
  if (hooks_.hold) held.holds[0] = hooks_.hold();
  held.views = with_kept ? locate_all() : locate();
  if (hooks_.hold) held.holds[1] = hooks_.hold();
  return held;
}

bool Slots::keep(const std::vector<size_t>& slots, const Manifest& offered) {
  if (slots == kept_ && !hooks_.loader) return false;
  manifest_ = declared_;
  region_maps_.erase(region_maps_.begin() + std::ssize(declared_), region_maps_.end());
  for (const TensorInfo& info : offered) {
    manifest_.push_back(info);
    region_maps_.emplace_back(info.shape, whole_of(info.shape));
  }
  if (gpu_) gpu_->set_region_maps(region_maps_);
  kept_ = slots;
  all_views_ = views_without_kept_ = nullptr;
  for (const size_t i : kept_) manifest_.at(i).shape = {0};
  return true;
}

void Slots::require_keepable(const std::vector<size_t>& slots) const {
  if (!hooks_.require_idle_adapter) return;
  const auto is_adapter = [](const TensorInfo& slot) { return slot.role == Role::kAdapter; };
  const auto kept =
      std::ranges::count_if(slots, [&](size_t i) { return is_adapter(declared_.at(i)); });
  if (kept == std::ranges::count_if(declared_, is_adapter))
    hooks_.require_idle_adapter(gate_.state().closed);
}

void Slots::require_offerable(const Manifest& offered) const {
  if (offered.empty() || declared_.empty() || !hooks_.loader || hooks_.loader->takes_adapters)
    return;
  throw Error(Error::kMismatch,
              "merge=False needs an engine whose base can be compared with the trainer's, and this "
              "one only has a loader");
}

int64_t Slots::bytes_with(const std::vector<size_t>& kept, const Manifest& offered) const {
  int64_t bytes = total_bytes(declared_) + total_bytes(offered);
  for (const size_t i : kept)
    bytes -= (i < declared_.size() ? declared_[i] : offered.at(i - declared_.size())).bytes();
  return bytes;
}

void Slots::check(const std::vector<TensorView>& views) const {
  if (views.size() != manifest_.size())
    throw Error("the engine's model has gained or lost tensors; create its Receiver again");
  for (size_t i = 0; i < views.size(); ++i) {
    const TensorInfo& slot = declared_[i];
    require_usable(views[i], slot.name());
    if (views[i].shape != slot.shape || views[i].dtype != slot.dtype) {
      throw Error(
          cat(slot.name(), " has changed shape or dtype in the engine; create its Receiver again"));
    }
    if (views[i].device.is_gpu() && views[i].device != device_) {
      throw Error(cat(slot.name(), " is on ", views[i].device.name(), ", and the receiver on ",
                      device_.name(), ". Put the model on one GPU, and then create its Receiver"));
    }
  }
}

ServedSums Slots::sums() {
  if (!hooks_.loader) return {sums_of(*locate_held(true).views)};
  if (!hooks_.loader->read_served)
    throw Error("it takes versions through a loader of its own, so its weights cannot be hashed");
  ServedSums found;
  hooks_.loader->read_served([&](const std::vector<TensorView>& views) {
    if (views.size() != declared_.size()) throw Error("the loader must have a view for each slot");
    for (size_t i = 0; i < views.size(); ++i) {
      if (views[i].count() == 0 && declared_[i].count() > 0) found.repacked.push_back(i);
      if (views[i].count() == 0) continue;
      require_usable(views[i], declared_[i].name());
      if (views[i].shape != declared_[i].shape || views[i].dtype != declared_[i].dtype)
        throw Error(cat("the loader's view of ", declared_[i].name(), " does not fit its slot"));
    }
    found.sums = sums_of(views);
  });
  return found;
}

std::vector<DigestSum> Slots::sums_of(const std::vector<TensorView>& views) {
  return gpu_ ? gpu_->sum(views, nullptr) : sum_tensors(views, region_maps_);
}

WeightBuffer::Allocate Slots::allocator(bool for_model) const {
  if (!gpu_) return Mapping::anonymous;
  return [this, for_model](int64_t size) {
    return for_model ? gpu_->allocate_for_model(size) : gpu::allocate_or_pin(device_.index, size);
  };
}

std::unique_ptr<Staging> Slots::begin_staging(std::vector<size_t> leaders, Staging::Targets to) {
  if (!gpu_) return stage_on_host(manifest_, region_maps_, std::move(leaders), std::move(to));
  return stage_with_gpu(manifest_, std::move(leaders), std::move(to), *gpu_, *copier_,
                        edit_workspace_);
}

const TensorInfo* Slots::first_offloaded(const std::vector<TensorView>& views) const {
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].device != device_ && views[i].count() > 0) return &manifest_[i];
  }
  return nullptr;
}

void Slots::require_editable(const SlotViews& views) const {
  require_apart(manifest_, views);
  if (const TensorInfo* slot = first_offloaded(views))
    throw Error(cat(slot->name(), " has left ", device_.name(), ", where its delta is"));
}

std::unique_ptr<Staging> Slots::begin_edits(std::vector<size_t> leaders,
                                            std::vector<TensorView> base) {
  const auto make = [this](std::deque<Edit> edits) -> std::shared_ptr<Edits> {
    if (!gpu_) return std::make_shared<HostEdits>(manifest_, region_maps_, std::move(edits));
    return std::make_shared<GpuEdits>(manifest_, edits, *gpu_, *copier_, edit_workspace_);
  };
  return stage_as_edits(manifest_, std::move(leaders), std::move(base), make);
}

Staged Slots::restage(std::shared_ptr<Edits> edits) {
  const HeldViews held = locate_held();
  require_editable(*held.views);
  std::vector<DigestSum> after = edits->preview(*held.views);
  const std::vector<DigestSum> now = kept_.empty() ? after : sums().sums;
  for (const size_t i : kept_) after[i] = now[i];
  return {.sums = std::move(after), .edits = std::move(edits), .base = held.views};
}

// Hashes the edits again, in the pause. Waiting for the GPU before the first hash instead would
// break a CUDA graph that is being captured under a pin.
void Slots::require_same_outcome(const std::vector<TensorView>& views, const Staged& staged) const {
  const auto is_same = [](const TensorView& a, const TensorView& b) {
    return a.count() == 0 || a == b;
  };
  const SlotViews& base = *staged.base;
  if (!gpu_ && (&base == &views || std::ranges::equal(base, views, is_same))) return;
  std::vector<DigestSum> now = staged.edits->preview(views);
  for (const size_t i : kept_) now[i] = staged.sums[i];
  const auto other = std::ranges::mismatch(now, staged.sums).in1;
  if (other == now.end()) return;
  throw Error(cat("the engine has written to ", manifest_[other - now.begin()].name(),
                  " since the delta was verified. If it does so as a rule, pass delta=False"));
}

void Slots::await_queued_work(Deadline deadline) const {
  if (gpu_) gpu_->await_queued_work(deadline);
}

void Slots::write(const SlotViews& views, const Staged& staged) {
  if (staged.edits) return staged.edits->apply(views);
  if (gpu_) return gpu_->write(views, staged.slot_ranges, staged.keep);
  const std::vector<ElementRange> element_ranges = element_ranges_of(views);
  const int threads = views.overlaps().empty() ? cpu::thread_share() : 1;
  cpu::parallel_for(threads, std::ssize(element_ranges), [&](int64_t i) {
    const auto [tensor, first, count, unused] = element_ranges[i];
    const TensorView& view = views[tensor];
    const std::byte* whole = staged.slot_ranges[tensor].data;  // on the host, a slot has one range
    if (whole != view.data) view.write(first, count, whole + first * size_of(view.dtype));
  });
}

}  // namespace weightsync::server_side
