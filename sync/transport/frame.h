// The 64-byte frames that the transports' sockets carry. docs/protocol.md has the layout.
#pragma once

#include <bit>

#include "sync/base/error.h"
#include "sync/net/socket.h"
#include "sync/transport/transport.h"

namespace weightsync {

static_assert(std::endian::native == std::endian::little,
              "frames, digests and files are little-endian");

struct Frame {
  enum Kind : uint16_t { kBegin = 1, kChunk, kEnd, kCredit, kDone, kBatch, kWaiting, kSource };
  static constexpr uint32_t kMagic = 0x31465357;  // "WSF1"
  /// In the frame of a delta, `chunk.at` is the length of the encoded bytes that follow. With
  /// kValues, the chunk's bytes follow, whatever the transport.
  enum Encoding : uint16_t { kRaw, kDelta, kValues };

  uint32_t magic = kMagic;
  uint16_t kind = 0;
  uint16_t encoding = kRaw;
  uint64_t sequence = 0;
  Chunk chunk;  // kCredit, kBatch and kSource use only its size
};
static_assert(sizeof(Frame) == 64);

inline Error damaged_frame() {
  return Error("a frame was damaged or out of order");
}

inline Frame make_frame(Frame::Kind kind, uint64_t sequence, const Chunk& chunk = {}) {
  return {.kind = kind, .sequence = sequence, .chunk = chunk};
}

inline Frame checked_frame(const Frame& frame, uint64_t sequence,
                           std::initializer_list<uint16_t> expected) {
  const bool is_delta =
      frame.encoding == Frame::kDelta && frame.chunk.at >= 0 && frame.chunk.at < frame.chunk.size;
  const bool is_coded =
      frame.kind == Frame::kChunk && (is_delta || frame.encoding == Frame::kValues);
  if (frame.magic != Frame::kMagic || (frame.encoding != Frame::kRaw && !is_coded) ||
      std::ranges::find(expected, frame.kind) == expected.end()) {
    throw damaged_frame();
  }
  if (frame.sequence != sequence)
    throw Error(cat("a frame of update ", frame.sequence, " arrived during update ", sequence));
  return frame;
}

inline Frame read_frame(Socket& socket, uint64_t sequence, std::initializer_list<uint16_t> expected,
                        Deadline deadline) {
  return checked_frame(socket.receive_value<Frame>(deadline), sequence, expected);
}

}  // namespace weightsync
