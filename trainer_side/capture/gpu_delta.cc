#include "trainer_side/capture/gpu_delta.h"

#include "kernels/cpu/parallel.h"
#include "kernels/delta.h"
#include "sync/gpu/memory.h"

namespace weightsync::trainer_side {
namespace {

using cuda::FindChanges;
using Listing = FindChanges::Listing;

constexpr int64_t kTileWords = FindChanges::kTile;
constexpr int64_t kWordsForEachChange = 16;  // so the list has an eighth of the snapshot's size
constexpr int64_t kSpanWords = 1 << 20;
// Density is measured over at least this many words, because changes come in clusters.
constexpr int64_t kMinDensityWords = 64 << 10;

constexpr int64_t kListingsAt = kAlignment;
int64_t list_at(const GpuDeltaEncoder::Buffers& buffers) {
  return align_up(kListingsAt + buffers.tiles * int64_t{sizeof(Listing)});
}
int64_t buffer_at(const GpuDeltaEncoder::Buffers& buffers) {
  return align_up(list_at(buffers) + buffers.changes * int64_t{sizeof(cuda::ListedChange)});
}

template <typename T>
T* in(const Memory& memory, int64_t at) {
  return reinterpret_cast<T*>(memory.data() + at);
}

}  // namespace

GpuDeltaEncoder::Buffers GpuDeltaEncoder::Buffers::for_plan(const CapturePlan& plan, int device,
                                                            int64_t most_buffer_bytes) {
  int64_t bytes = 0;
  int64_t outputs = 0;
  for (const std::vector<OutputRange>& of_tensor : plan.outputs) {
    outputs += std::ssize(of_tensor);
    for (const OutputRange& output : of_tensor)
      bytes += output.count() * size_of(plan.schema->manifest[output.tensor].dtype);
  }
  Buffers buffers{.buffer_bytes = std::min(bytes + (outputs + 2) * kAlignment, most_buffer_bytes)};
  // Each output range starts a new tile, and so does each part of it that is launched separately.
  buffers.tiles = 2 * (bytes / 2 / kTileWords + outputs + bytes / buffers.buffer_bytes);
  buffers.changes =
      std::min<int64_t>(bytes / 2 / kWordsForEachChange + kMinDensityWords, INT32_MAX);
  buffers.on_gpu = gpu::allocate_if_spare(device, buffer_at(buffers) + buffers.buffer_bytes);
  try {
    if (buffers.on_gpu) buffers.on_host = gpu::pinned(device, buffer_at(buffers));
  } catch (const Error&) {
    buffers.on_gpu.reset();
  }
  return buffers;
}

GpuDeltaEncoder::GpuDeltaEncoder(Buffers buffers, std::shared_ptr<Memory> snapshot,
                                 std::shared_ptr<Memory> base, double densest, gpu::Stream& stream)
    : buffers_(std::move(buffers)),
      snapshot_(std::move(snapshot)),
      base_(std::move(base)),
      densest_(densest),
      stream_(stream) {
  stream_.hold(buffers_.on_gpu);
  stream_.hold(base_);
  stream_.zero(buffers_.on_gpu->data(), sizeof(uint64_t));
}

// Whether the bytes at `at` can extend the last comparison. A tile must not split an element.
bool GpuDeltaEncoder::continues_last(int64_t at) const {
  if (unflushed_.empty()) return false;
  const FindChanges& last = unflushed_.back();
  return last.out + 2 * last.words == snapshot_->data() + at && last.words % 4 == 0;
}

std::byte* GpuDeltaEncoder::divert(int64_t at, int64_t size, cuda::Batches& batches) {
  if (align_up(buffered_) + kAlignment + size > buffers_.buffer_bytes) flush(batches);
  const int64_t used = tiles_ + (unflushed_.empty() ? 0 : tiles_of(unflushed_.back()));
  if (used + size / 2 / kTileWords + 1 > buffers_.tiles) return nullptr;
  const Memory& on_gpu = *buffers_.on_gpu;
  if (!continues_last(at)) {
    tiles_ = used;
    buffered_ = align_up(buffered_) + at % kAlignment;
    unflushed_.push_back({.now = on_gpu.data() + buffer_at(buffers_) + buffered_,
                          .before = base_->data() + at,
                          .out = snapshot_->data() + at,
                          .listings = in<Listing>(on_gpu, kListingsAt) + tiles_,
                          .list = in<cuda::ListedChange>(on_gpu, list_at(buffers_)),
                          .room = static_cast<uint32_t>(buffers_.changes),
                          .claimed = in<uint64_t>(on_gpu, 0)});
  }
  int64_t& words = unflushed_.back().words;
  for (int64_t done = 0; done < size / 2; done += kSpanWords) {
    compared_.push_back({at + 2 * done, 2 * std::min(kSpanWords, size / 2 - done),
                         tiles_ * kTileWords + words + done});
  }
  words += size / 2;
  return on_gpu.data() + buffer_at(buffers_) + std::exchange(buffered_, buffered_ + size);
}

void GpuDeltaEncoder::capture(const Run& run, const LowRank* update, TensorStats* stat,
                              cuda::Batches& batches) {
  const int64_t size = size_of(run.to);
  const int64_t at = std::bit_cast<intptr_t>(run.out) - std::bit_cast<intptr_t>(snapshot_->data());
  if (size < 2 || at < 0 || at >= snapshot_->size()) return batches.capture(run, update, stat);
  int64_t length = (buffers_.buffer_bytes - kAlignment) / size;
  if (update != nullptr && update->columns <= length) length -= length % update->columns;
  const int64_t end = run.first + run.count;
  for (int64_t first = run.first; first < end;) {
    const int64_t next = end - first <= length ? end : (first / length + 1) * length;
    Run part = run.part(std::exchange(first, next), next);
    if (std::byte* place = divert(part.out - snapshot_->data(), part.count * size, batches))
      part.out = place;
    batches.capture(part, update, stat);
  }
}

void GpuDeltaEncoder::flush(cuda::Batches& batches) {
  stream_.launch(std::exchange(batches, {}));
  if (!unflushed_.empty()) tiles_ += tiles_of(unflushed_.back());
  for (const FindChanges& work : std::exchange(unflushed_, {})) stream_.launch(work);
  buffered_ = 0;
}

// Encodes the listed changes of `part` as spans. A tile whose changes were not listed ends a span.
// A span is dropped if it is too dense, or if its encoding is not smaller than its bytes.
void GpuDeltaEncoder::encode(const ComparedRange& part, std::vector<CodedChunk>& spans) const {
  const Listing* listings = in<Listing>(*buffers_.on_host, kListingsAt);
  const cuda::ListedChange* list = in<cuda::ListedChange>(*buffers_.on_host, list_at(buffers_));
  const int64_t end = part.word + part.size / 2;
  for (int64_t first = part.word, tile = first / kTileWords; first < end;
       first = ++tile * kTileWords) {
    DeltaWriter writer;
    int64_t changes = 0;
    for (; tile * kTileWords < end && listings[tile].first != Listing::kUnlisted; ++tile) {
      for (const auto [own, difference] :
           std::span(list + listings[tile].first, listings[tile].count)) {
        const int64_t word = tile * kTileWords + own;
        if (word < first || word >= end) continue;
        writer.add({static_cast<uint32_t>(word - first), difference});
        ++changes;
      }
    }
    const int64_t words = std::min(tile * kTileWords, end) - first;
    std::vector<std::byte> coded = writer.finish();
    if (std::ssize(coded) < 2 * words &&
        static_cast<double>(changes) <=
            densest_ * static_cast<double>(std::max(words, kMinDensityWords)))
      spans.push_back({{.size = 2 * words, .at = part.at + 2 * (first - part.word)},
                       share_coded(std::move(coded))});
  }
}

std::vector<CodedChunk> GpuDeltaEncoder::finish(int threads, Deadline deadline) const {
  gpu::Stream own(stream_.device());
  const auto fetch = [&](int64_t at, int64_t size) {
    own.hold(buffers_.on_gpu);
    own.hold(buffers_.on_host);
    own.copy(buffers_.on_host->data() + at, buffers_.on_gpu->data() + at, size);
    own.drain(deadline);
  };
  fetch(0, kListingsAt + tiles_ * int64_t{sizeof(Listing)});
  const int64_t listed = std::min(*in<int64_t>(*buffers_.on_host, 0), buffers_.changes);
  fetch(list_at(buffers_), listed * int64_t{sizeof(cuda::ListedChange)});

  std::vector<std::vector<CodedChunk>> of_parts(compared_.size());
  cpu::parallel_for(threads, std::ssize(compared_),
                    [&](int64_t i) { encode(compared_[i], of_parts[i]); });
  std::vector<CodedChunk> spans;
  for (std::vector<CodedChunk>& some : of_parts) std::ranges::move(some, std::back_inserter(spans));
  std::ranges::sort(spans, {}, &CodedChunk::at);
  return spans;
}

}  // namespace weightsync::trainer_side
