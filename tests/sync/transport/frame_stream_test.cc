#include "sync/transport/frame_stream.h"

#include <gtest/gtest.h>
#include <sys/socket.h>

#include "sync/base/interrupt.h"
#include "tests/support/chance.h"

namespace weightsync {
namespace {

TEST(FrameStream, PayloadsOfAnySizeArriveAfterTheirFrames) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    Socket sender{Fd(ends[0])};
    Socket receiver{Fd(ends[1])};
    Chance chance(seed);
    std::vector<std::vector<std::byte>> payloads(500);
    for (auto& payload : payloads)
      payload = chance.bytes(chance.between(0, 1 << chance.between(0, 16)));

    const Task sending = spawn([&] {
      FrameWriter frames(sender, 7, after(10));
      for (const std::span<const std::byte> payload : payloads) {
        frames.add(make_frame(Frame::kChunk, 7, {.size = std::ssize(payload)}));
        const size_t split = chance.between(0, std::ssize(payload));
        frames.add(payload.first(split));
        frames.add(payload.subspan(split));
        if (chance.between(0, 30) == 0) frames.flush();
      }
      frames.add(make_frame(Frame::kEnd, 7));
      frames.flush();
    });
    FrameReader frames(receiver, 7, after(10));
    for (const auto& payload : payloads) {
      std::vector<std::byte> found(frames.next().chunk.size);
      frames.read(std::span(found).subspan(frames.read_ready(found)));
      ASSERT_TRUE(found == payload) << seed;
    }
    EXPECT_EQ(frames.next().kind, Frame::kEnd);
  }
}

}  // namespace
}  // namespace weightsync
