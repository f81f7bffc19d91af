#include "server_side/swap/loader.h"

namespace weightsync::server_side {
namespace {

bool is_free(const std::shared_ptr<WeightBuffer>& buffer) {
  return buffer.use_count() == 1;
}

}  // namespace

std::shared_ptr<WeightBuffer> LoaderSession::free_buffer(const Manifest& slots) {
  if (loader_.allocate_buffer) return loader_.allocate_buffer(slots);
  const std::vector<int64_t> offsets = WeightBuffer::offsets_of(slots);
  for (const std::shared_ptr<WeightBuffer>& buffer : buffers_) {
    if (!is_free(buffer) || buffer->memory->size() != offsets.back() + kAlignment) continue;
    buffer->offsets.assign(offsets.begin(), offsets.end() - 1);
    return buffer;
  }
  release();
  const auto file = std::make_shared<Fd>(create_memory_file(offsets.back() + kAlignment));
  buffers_.push_back(
      WeightBuffer::allocate(slots, [&](int64_t /*size*/) { return Mapping::shared(*file); }));
  buffers_.back()->file = file;
  return buffers_.back();
}

void LoaderSession::release() {
  std::erase_if(buffers_, is_free);
}

std::optional<WeightBuffer> LoaderSession::last_loaded(const Manifest& slots) const {
  WeightBuffer buffer{loaded_.memory.lock(), loaded_.offsets};
  if (!buffer.memory || buffer.offsets.size() != slots.size()) return std::nullopt;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].bytes() > buffer.memory->size() - buffer.offsets[i]) return std::nullopt;
  }
  return buffer;
}

void LoaderSession::stage(const Manifest& slots, const std::shared_ptr<WeightBuffer>& buffer,
                          bool is_own_buffer, const Json& notes) {
  staged_ = is_own_buffer ? BufferRef{buffer->memory, buffer->offsets} : BufferRef();
  const auto token = std::make_shared<std::shared_ptr<WeightBuffer>>(buffer);
  loader_reference_ = token;
  has_begun_ = true;
  loader_.stage(slots, {{token, buffer->memory.get()}, buffer->offsets, nullptr, buffer->file},
                notes);
}

bool LoaderSession::load(int64_t step, Deadline deadline) {
  loaded_ = std::exchange(staged_, {});
  loader_.load(step, deadline);
  return !loader_reference_.expired();
}

void LoaderSession::end() {
  if (std::exchange(has_begun_, false)) loader_.end();
}

}  // namespace weightsync::server_side
