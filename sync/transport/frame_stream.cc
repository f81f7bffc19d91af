#include "sync/transport/frame_stream.h"

#include <cstring>

namespace weightsync {
namespace {

constexpr size_t kLargestBatchedPayload = 16 << 10;
constexpr size_t kLargestFrameBatch = 64 << 10;

}  // namespace

void FrameWriter::add(const Frame& frame) {
  if (batch_.size() + sizeof frame > kLargestFrameBatch) flush();
  const auto bytes = std::as_bytes(std::span(&frame, 1));
  batch_.insert(batch_.end(), bytes.begin(), bytes.end());
}

void FrameWriter::add(std::span<const std::byte> bytes) {
  const bool follows_a_frame = batch_.size() > sizeof(Frame);
  if (!follows_a_frame || bytes.size() > kLargestBatchedPayload ||
      batch_.size() + bytes.size() > kLargestFrameBatch)
    return flush(bytes);
  batch_.insert(batch_.end(), bytes.begin(), bytes.end());
}

void FrameWriter::flush(std::span<const std::byte> payload) {
  const size_t queued = batch_.size() - sizeof(Frame);
  const Frame header = make_frame(Frame::kBatch, sequence_, {.size = static_cast<int64_t>(queued)});
  std::memcpy(batch_.data(), &header, sizeof header);
  socket_.send(std::span(batch_).subspan(queued > sizeof(Frame) ? 0 : sizeof header), payload,
               deadline_);
  batch_.resize(sizeof header);
}

Frame FrameReader::next() {
  while (true) {
    Frame frame;
    read(std::as_writable_bytes(std::span(&frame, 1)));
    checked_frame(frame, sequence_,
                  {Frame::kChunk, Frame::kEnd, Frame::kBatch, Frame::kWaiting, Frame::kSource});
    if (frame.kind != Frame::kBatch) return frame;
    if (taken_ < batch_.size() || static_cast<size_t>(frame.chunk.size) > kLargestFrameBatch)
      throw damaged_frame();
    batch_.resize(frame.chunk.size);
    taken_ = 0;
    socket_.receive(batch_, deadline_);
  }
}

std::span<std::byte> FrameReader::take_batched(std::span<std::byte> into) {
  const size_t size = std::min(into.size(), batch_.size() - taken_);
  if (size > 0) std::memcpy(into.data(), &batch_[taken_], size);
  taken_ += size;
  return into.subspan(size);
}

void FrameReader::read(std::span<std::byte> payload) {
  socket_.receive(take_batched(payload), deadline_);
}

size_t FrameReader::read_ready(std::span<std::byte> payload) {
  const std::span<std::byte> rest = take_batched(payload);
  return payload.size() - rest.size() + socket_.receive_ready(rest);
}

}  // namespace weightsync
