#include "sync/transport/snapshot_reader.h"

#include <cstring>

#include "sync/gpu/memory.h"

namespace weightsync {
namespace {

constexpr int64_t kPage = 8 << 20;

}  // namespace

SnapshotReader::Reading::~Reading() {
  for (Buffer& buffer : reader_.buffers_) buffer.page = -1;
  try {
    if (reader_.stream_) reader_.stream_->drain(after(0.5));
  } catch (const std::exception&) {
    reader_.buffers_ = {};  // a copy may still write to them, so do not reuse them
  }
  reader_.stream_.reset();
}

void SnapshotReader::fill(Buffer& buffer, const Snapshot& snapshot, int64_t at, int64_t end) {
  const Memory& memory = *snapshot.memory;
  if (!stream_) stream_.emplace(memory.device().index);
  if (!buffer.memory) buffer.memory = gpu::pinned(stream_->device(), kPage);
  if (const gpu::Event* captured = snapshot.event_for(end)) stream_->wait_for(*captured);
  stream_->hold(snapshot.memory);
  stream_->hold(buffer.memory);
  stream_->copy(buffer.memory->data(), memory.data() + at, end - at);
  buffer.filled = stream_->mark();
}

SnapshotReader::Buffer& SnapshotReader::fetch(const Snapshot& snapshot, int64_t page) {
  Buffer& buffer = buffers_[page % 2];
  if (buffer.page == page) return buffer;
  fill(buffer, snapshot, page * kPage, std::min((page + 1) * kPage, snapshot.memory->size()));
  buffer.page = page;
  return buffer;
}

void SnapshotReader::read(const Snapshot& snapshot, int64_t at, int64_t size, Deadline deadline,
                          const Take& take) {
  if (!snapshot.memory->device().is_gpu()) {
    if (const gpu::Event* captured = snapshot.event_for(at + size)) captured->wait(deadline);
    return take({snapshot.memory->data() + at, static_cast<size_t>(size)});
  }
  const int64_t end = at + size;
  for (; snapshot.is_staging_buffer && at < end; at += kPage) {
    const int64_t length = std::min(end - at, kPage);
    fill(buffers_[0], snapshot, at, at + length);
    buffers_[0].filled->wait(deadline);
    take({buffers_[0].memory->data(), static_cast<size_t>(length)});
  }
  while (at < end) {
    const int64_t page = at / kPage;
    const int64_t next = (page + 1) * kPage;
    const Buffer& buffer = fetch(snapshot, page);
    if (next < snapshot.memory->size()) fetch(snapshot, page + 1);
    buffer.filled->wait(deadline);
    take({buffer.memory->data() + at % kPage, static_cast<size_t>(std::min(end, next) - at)});
    at = next;
  }
}

void SnapshotReader::read(const Snapshot& snapshot, const Chunk& chunk, Deadline deadline,
                          const Take& take) {
  if (!chunk.is_spread()) return read(snapshot, chunk.at, chunk.size, deadline, take);
  if (std::ssize(packed_) < chunk.size) packed_.resize(chunk.size);
  int64_t done = 0;
  int64_t passed = 0;
  read(snapshot, chunk.at, chunk.end() - chunk.at, deadline, [&](std::span<const std::byte> bytes) {
    while (done < chunk.size) {
      const int64_t from = chunk.gaps.distance(chunk.offset, done) - passed;
      const int64_t size = chunk.gaps.unbroken(
          chunk.offset + done, std::min(chunk.size - done, std::ssize(bytes) - from));
      if (size <= 0) break;
      std::memcpy(&packed_[done], &bytes[from], size);
      done += size;
    }
    passed += std::ssize(bytes);
  });
  take(std::span(packed_).first(chunk.size));
}

std::shared_ptr<SnapshotReader> SnapshotReaderPool::borrow() {
  std::unique_lock lock(mutex_);
  if (free_.empty()) free_.push_back(&all_.emplace_back());
  SnapshotReader* reader = free_.back();
  free_.pop_back();
  lock.unlock();
  return {reader, [this](SnapshotReader* returned) {
            const std::lock_guard returning(mutex_);
            free_.push_back(returned);
          }};
}

}  // namespace weightsync
