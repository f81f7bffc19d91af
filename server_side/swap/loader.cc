#include "server_side/swap/loader.h"

namespace weightsync::server_side {
namespace {

bool is_free(const std::shared_ptr<Area>& area) {
  return area.use_count() == 1;
}

}  // namespace

std::shared_ptr<Area> Loading::free_area(const Manifest& slots) {
  if (loader_.room) return loader_.room(slots);
  const std::vector<int64_t> offsets = Area::offsets_of(slots);
  for (const std::shared_ptr<Area>& area : areas_) {
    if (!is_free(area) || area->memory->size() != offsets.back() + kAlignment) continue;
    area->offsets.assign(offsets.begin(), offsets.end() - 1);
    return area;
  }
  release();
  const auto file = std::make_shared<Fd>(create_memory_file(offsets.back() + kAlignment));
  areas_.push_back(Area::allocate(slots, [&](int64_t /*size*/) { return Mapping::shared(*file); }));
  areas_.back()->file = file;
  return areas_.back();
}

void Loading::release() {
  std::erase_if(areas_, is_free);
}

std::optional<Area> Loading::last_loaded(const Manifest& slots) const {
  Area area{loaded_.memory.lock(), loaded_.offsets};
  if (!area.memory || area.offsets.size() != slots.size()) return std::nullopt;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].bytes() > area.memory->size() - area.offsets[i]) return std::nullopt;
  }
  return area;
}

void Loading::stage(const Manifest& slots, const std::shared_ptr<Area>& area, bool is_ours,
                    const Json& notes) {
  staged_ = is_ours ? Trace{area->memory, area->offsets} : Trace();
  const auto token = std::make_shared<std::shared_ptr<Area>>(area);
  lent_ = token;
  has_begun_ = true;
  loader_.stage(slots, {{token, area->memory.get()}, area->offsets, nullptr, area->file}, notes);
}

bool Loading::load(int64_t step, Deadline deadline) {
  loaded_ = std::exchange(staged_, {});
  loader_.load(step, deadline);
  return !lent_.expired();
}

void Loading::end() {
  if (std::exchange(has_begun_, false)) loader_.end();
}

}  // namespace weightsync::server_side
