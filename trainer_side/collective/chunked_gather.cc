#include "trainer_side/collective/chunked_gather.h"

#include <cstring>

namespace weightsync::trainer_side {
namespace {

// One rank's parts as one stream of bytes.
struct Cursor {
  std::span<const std::span<std::byte>> parts;
  size_t offset = 0;  // in the first part

  // Calls copy(bytes, position) over the next `size` bytes, or all that are left.
  template <typename Copy>
  void advance(size_t size, const Copy& copy) {
    for (size_t done = 0; done < size && !parts.empty();) {
      const size_t n = std::min(size - done, parts.front().size() - offset);
      if (n > 0) copy(parts.front().subspan(offset, n), done);
      done += n;
      offset += n;
      if (offset == parts.front().size()) *this = {parts.subspan(1)};
    }
  }
};

// All ranks' streams, taken a share of each at a time.
class Rounds {
 public:
  Rounds(const ChunkedGather::Parts& parts, int rank, int64_t bucket_bytes) : rank_(rank) {
    for (const auto& stream : parts) {
      size_t length = 0;
      for (const std::span<std::byte> part : stream) length += part.size();
      longest_ = std::max(longest_, length);
      cursors_.push_back({stream});
    }
    share_ = std::min<size_t>(longest_, std::max<int64_t>(bucket_bytes / std::ssize(parts), 1));
  }

  size_t share() const { return share_; }

  // In each round: copies to `mine`, gather(size), and copies from `all`.
  template <typename Copy, typename Gather>
  void run(std::byte* mine, const std::byte* all, const Copy& copy, const Gather& gather) {
    for (size_t done = 0; done < longest_; done += share_) {
      const size_t size = std::min(share_, longest_ - done);
      cursors_[rank_].advance(size, [&](std::span<std::byte> bytes, size_t at) {
        copy(mine + at, bytes.data(), bytes.size());
      });
      gather(size);
      for (size_t rank = 0; rank < cursors_.size(); ++rank) {
        if (rank == rank_) continue;
        cursors_[rank].advance(size, [&](std::span<std::byte> bytes, size_t at) {
          copy(bytes.data(), all + rank * size + at, bytes.size());
        });
      }
    }
  }

 private:
  size_t rank_;
  size_t longest_ = 0;
  size_t share_ = 0;
  std::vector<Cursor> cursors_;
};

}  // namespace

void ChunkedGather::complete(const Parts& parts) {
  if (group_.size() == 1) return;
  Rounds rounds(parts, group_.rank(), bucket_bytes_);
  if (rounds.share() > mine_.size()) {
    group_.agree([&] {
      all_.resize(rounds.share() * parts.size());
      mine_.resize(rounds.share());
    });
  }
  rounds.run(mine_.data(), all_.data(), std::memcpy, [&](size_t size) {
    group_.all_gather(std::span(mine_).first(size), std::span(all_).first(size * parts.size()));
  });
}

std::exception_ptr GpuChunkedGather::complete(const ChunkedGather::Parts& parts,
                                              gpu::Stream& stream) {
  if (group_.size() == 1) return nullptr;
  Rounds rounds(parts, group_.rank(), bucket_bytes_);
  if (const size_t share = align_up(static_cast<int64_t>(rounds.share())); share > largest_share_) {
    largest_share_ = 0;
    group_.agree([&] { room_ = trainer_.gpu_buffer(stream.device(), share * (parts.size() + 1)); });
    largest_share_ = share;
  }
  std::exception_ptr failure;
  cuda::Batches copies;
  const auto flush = [&] {
    try {
      stream.launch(std::exchange(copies, {}));
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  };
  const size_t mine = largest_share_ * parts.size();
  rounds.run(
      room_ + mine, room_,
      [&](std::byte* to, const std::byte* from, size_t size) {
        copies.move(to, from, static_cast<int64_t>(size));
      },
      [&](size_t size) {
        flush();
        stream.use();
        trainer_.all_gather_on_gpu(mine, size);
      });
  flush();
  return failure;
}

}  // namespace weightsync::trainer_side
