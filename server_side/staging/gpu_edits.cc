#include "server_side/staging/gpu_edits.h"

#include <cstring>

#include "kernels/cpu/parallel.h"
#include "kernels/delta.h"
#include "sync/gpu/strided_copy.h"

namespace weightsync::server_side {
namespace {

using cuda::AddChanges;
using EditPart = GpuEdits::EditPart;

constexpr int64_t kTileBytes = 2 * AddChanges::kTile;
constexpr int64_t kLongestPart = 16 * kTileBytes;

struct Decoded {
  std::vector<EditPart> parts;  // their `at` counts from the start of `bytes`
  std::vector<cuda::ListedChange> list;
  std::span<const std::byte> bytes;
};

Decoded decode(const Edit& edit, const TensorInfo& slot) {
  Decoded decoded{.bytes = edit.bytes};
  for (int64_t done = 0; done < edit.size; done += kLongestPart) {
    const int64_t size = std::min(kLongestPart, edit.size - done);
    decoded.parts.push_back({edit.slot, edit.offset + done, size, edit.is_delta, done});
  }
  if (!edit.is_delta) return decoded;
  if (size_of(slot.dtype) < 2 && !edit.bytes.empty()) throw damaged_delta(slot);
  DeltaReader reader(edit.bytes, edit.size / 2);
  for (auto group = reader.next(); !group.empty(); group = reader.next()) {
    for (const auto [word, difference] : group) {
      const int64_t byte = int64_t{2} * word;
      EditPart& part = decoded.parts[byte / kLongestPart];
      if (part.counts.empty()) {
        part.at = std::ssize(decoded.list) * int64_t{sizeof(cuda::ListedChange)};
        part.counts.resize((part.size + kTileBytes - 1) / kTileBytes);
      }
      ++part.counts[byte % kLongestPart / kTileBytes];
      decoded.list.push_back({static_cast<uint16_t>(word), difference});
    }
  }
  if (reader.is_damaged()) throw damaged_delta(slot);
  decoded.bytes = std::as_bytes(std::span(decoded.list));
  return decoded;
}

// Copies the decoded edits to `store`, each at a multiple of kAlignment. Small edits share a copy.
void upload(const std::vector<Decoded>& all, const std::shared_ptr<Memory>& store,
            H2DCopier& copier) {
  copier.begin(store);
  std::byte* buffer = nullptr;
  int64_t sent = 0;
  int64_t held = 0;
  const auto send = [&] {
    copier.upload(store->data() + sent, held);
    sent += std::exchange(held, 0);
  };
  for (const Decoded& each : all) {
    for (std::span rest = each.bytes; !rest.empty();) {
      if (held == 0) buffer = copier.borrow();
      const int64_t size = std::min(std::ssize(rest), kLargestReservation - held);
      std::memcpy(buffer + held, rest.data(), size);
      rest = rest.subspan(size);
      held = align_up(held + size);
      if (held == kLargestReservation) send();
    }
  }
  if (held > 0) send();
  copier.end(gpu::soon());
}

template <typename Allocate>
void reserve(std::shared_ptr<Memory>& memory, int64_t size, const Allocate& allocate) {
  if (memory && memory.use_count() == 1 && memory->size() >= size) return;
  memory.reset();
  memory = allocate(size);
}

}  // namespace

// Batches the work on many parts into few kernel launches. Each part has up to four steps, which
// `flush` launches in this order: `read`, `add_changes`, `write` and `last`.
class GpuEdits::Queue {
 public:
  Queue(GpuEdits& edits, const std::vector<TensorView>& views)
      : edits_(edits), workspace_(edits.workspace_), views_(views), stream_(edits.gpu_.stream()) {
    edits.gpu_.settle();  // a failed call's kernels may still read the tiles
    for (const auto& memory : {workspace_.store, workspace_.scratch, workspace_.tiles})
      stream_.hold(memory);
  }

  std::byte* stored(const EditPart& part) const { return workspace_.store->data() + part.at; }
  /// Returns the part's address in its slot, or null if the slot is strided.
  std::byte* in_slot(const EditPart& part) const {
    const TensorView& view = views_[part.slot];
    return view.is_contiguous() ? view.data + part.offset : nullptr;
  }
  /// Reserves scratch memory. It may flush, so call it before queuing the part's steps.
  std::byte* scratch_for(const EditPart& part) {
    const int64_t phase = part.offset % kAlignment;
    if (align_up(used_) + phase + part.size > workspace_.scratch->size()) flush();
    used_ = align_up(used_) + phase + part.size;
    return workspace_.scratch->data() + used_ - part.size;
  }

  void read(const EditPart& part, std::byte* to) {
    if (std::byte* from = in_slot(part)) return reads_.move(to, from, part.size);
    stream_.launch(strided(part, to, true));
  }
  void add_changes(const EditPart& part, std::byte* words) {
    if (part.counts.empty()) return;
    const auto* next = reinterpret_cast<const cuda::ListedChange*>(stored(part));
    for (size_t i = 0; i < part.counts.size(); next += part.counts[i++]) {
      if (part.counts[i] > 0) tiles()[tiles_++] = {words + i * kTileBytes, next, part.counts[i]};
    }
  }
  void write(const EditPart& part, std::byte* from) {
    if (std::byte* to = in_slot(part)) return writes_.move(to, from, part.size);
    strided_writes_.push_back(strided(part, from, false));
  }
  cuda::Batches& last() { return last_; }

  void flush() {
    stream_.launch(std::exchange(reads_, {}));
    if (tiles_ > launched_)
      stream_.launch(AddChanges{tiles() + launched_, tiles_ - launched_, edits_.is_reversed_});
    launched_ = tiles_;
    stream_.launch(std::exchange(writes_, {}));
    for (const auto& copy : std::exchange(strided_writes_, {})) stream_.launch(copy);
    stream_.launch(std::exchange(last_, {}));
    used_ = 0;
  }
  void finish() {
    flush();
    stream_.drain(gpu::soon());
  }

 private:
  AddChanges::Tile* tiles() const {
    return reinterpret_cast<AddChanges::Tile*>(workspace_.tiles->data());
  }
  cuda::StridedCopy strided(const EditPart& part, std::byte* packed, bool packs) const {
    const TensorView& view = views_[part.slot];
    const int64_t size = size_of(view.dtype);
    return gpu::strided_copy(view, part.offset / size, part.size / size, packed, packs);
  }

  const GpuEdits& edits_;
  const Workspace& workspace_;
  const std::vector<TensorView>& views_;
  gpu::Stream& stream_;
  cuda::Batches reads_;
  cuda::Batches writes_;
  std::vector<cuda::StridedCopy> strided_writes_;
  cuda::Batches last_;
  int64_t used_ = 0;  // bytes of the scratch memory
  uint32_t tiles_ = 0;
  uint32_t launched_ = 0;
};

GpuEdits::GpuEdits(const Manifest& slots, const std::deque<Edit>& edits, GpuOps& gpu_ops,
                   H2DCopier& copier, Workspace& workspace)
    : slots_(slots), gpu_(gpu_ops) {
  std::vector<Decoded> all(edits.size());
  cpu::parallel_for(cpu::thread_share(), std::ssize(edits),
                    [&](int64_t i) { all[i] = decode(edits[i], slots[edits[i].slot]); });
  int64_t stored = 0;
  int64_t tiles = 0;
  int64_t spanned = 0;
  for (Decoded& each : all) {
    for (EditPart& part : each.parts) {
      part.at += stored;
      tiles += std::ssize(part.counts);
      spanned += part.size + 2 * kAlignment;
      parts_.push_back(std::move(part));
    }
    stored += align_up(std::ssize(each.bytes));
  }
  const int device = gpu_ops.device();
  // Allocate with headroom, since the next version will need about as much.
  reserve(workspace.store, stored,
          [&](int64_t size) { return gpu::allocate_or_pin(device, size + size / 4); });
  reserve(workspace.tiles, tiles * int64_t{sizeof(AddChanges::Tile)},
          [&](int64_t size) { return gpu::pinned(device, 2 * size); });
  reserve(workspace.scratch,
          std::min(spanned, std::max(workspace.scratch_bytes, kLongestPart + kAlignment)),
          [&](int64_t size) { return gpu::allocate_or_pin(device, size); });
  workspace_ = workspace;
  upload(all, workspace_.store, copier);
}

std::vector<DigestSum> GpuEdits::preview(const std::vector<TensorView>& base) {
  Queue queue(*this, base);
  TensorStats* stats = gpu_.begin_sums(slots_.size());
  for (const EditPart& part : parts_) {
    std::byte* outcome = part.is_delta ? queue.in_slot(part) : queue.stored(part);
    if (outcome == nullptr || !part.counts.empty()) {
      outcome = queue.scratch_for(part);
      queue.read(part, outcome);
      queue.add_changes(part, outcome);
    }
    const DType dtype = slots_[part.slot].dtype;
    const int64_t size = size_of(dtype);
    gpu_.digest(queue.last(), {part.slot, part.offset / size, part.size / size, outcome}, dtype,
                stats);
  }
  queue.flush();
  return gpu_.finish_sums({});
}

void GpuEdits::rebuild(const std::vector<TensorView>& base,
                       const std::vector<TensorView>& destinations,
                       std::shared_ptr<const void> keep) {
  Queue queue(*this, base);
  gpu_.stream().hold(std::move(keep));
  for (const EditPart& part : parts_) {
    std::byte* to = destinations[part.slot].data + part.offset;
    part.is_delta ? queue.read(part, to) : queue.last().move(to, queue.stored(part), part.size);
    queue.add_changes(part, to);
  }
  queue.finish();
}

void GpuEdits::apply(const std::vector<TensorView>& views) {
  Queue queue(*this, views);
  for (const EditPart& part : parts_) {
    if (part.is_delta && part.counts.empty()) continue;
    if (std::byte* words = part.is_delta ? queue.in_slot(part) : nullptr) {
      queue.add_changes(part, words);
      continue;
    }
    std::byte* old = queue.scratch_for(part);
    queue.read(part, old);
    queue.add_changes(part, old);
    queue.write(part, part.is_delta ? old : queue.stored(part));
    if (!part.is_delta) queue.last().move(queue.stored(part), old, part.size);
  }
  queue.finish();
  is_reversed_ = !is_reversed_;
}

}  // namespace weightsync::server_side
