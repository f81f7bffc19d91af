#include "trainer_side/capture/chunked_gather.h"

#include <cstring>

#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

// Reads or writes one rank's parts as if they were one contiguous stream of bytes.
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

// Splits all ranks' byte streams into rounds. Each round gathers one chunk of every rank's stream.
class Rounds {
 public:
  Rounds(const ChunkedGather::Parts& parts, int rank, int64_t bucket_bytes) : rank_(rank) {
    for (const auto& stream : parts) {
      size_t length = 0;
      for (const std::span<std::byte> part : stream) length += part.size();
      longest_ = std::max(longest_, length);
      cursors_.push_back({stream});
    }
    chunk_ = std::min<size_t>(longest_, std::max<int64_t>(bucket_bytes / std::ssize(parts), 1));
  }

  size_t chunk() const { return chunk_; }

  // Each round copies this rank's next chunk to `mine`, calls gather(size), and copies the other
  // ranks' chunks from `all` to their destinations.
  template <typename Copy, typename Gather>
  void run(std::byte* mine, const std::byte* all, const Copy& copy, const Gather& gather) {
    for (size_t done = 0; done < longest_; done += chunk_) {
      const size_t size = std::min(chunk_, longest_ - done);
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
  size_t chunk_ = 0;
  std::vector<Cursor> cursors_;
};

}  // namespace

void ChunkedGather::complete(const Parts& parts) {
  if (group_.size() == 1) return;
  Rounds rounds(parts, group_.rank(), bucket_bytes_);
  if (rounds.chunk() > mine_.size()) {
    group_.run_on_all([&] {
      all_.resize(rounds.chunk() * parts.size());
      mine_.resize(rounds.chunk());
    });
  }
  rounds.run(mine_.data(), all_.data(), std::memcpy, [&](size_t size) {
    group_.all_gather(std::span(mine_).first(size), std::span(all_).first(size * parts.size()));
  });
}

void GpuChunkedGather::reserve(size_t bytes, int device) {
  if (bytes <= capacity_) return;
  capacity_ = 0;
  group_.run_on_all([&] { buffer_ = trainer_.gpu_buffer(device, bytes); });
  capacity_ = bytes;
}

std::exception_ptr GpuChunkedGather::max(std::span<int32_t> values, gpu::Stream& stream) {
  if (group_.size() == 1) return nullptr;
  const std::span<std::byte> bytes = std::as_writable_bytes(values);
  const size_t step = std::min<size_t>(bytes.size(), align_up(bucket_bytes_));
  reserve(step, stream.device());
  std::exception_ptr failure;
  const auto copy = [&](std::byte* to, const std::byte* from, size_t size) {
    cuda::Batches copies;
    copies.move(to, from, static_cast<int64_t>(size));
    attempt(failure, [&] { stream.launch(copies); });
  };
  for (size_t done = 0; done < bytes.size(); done += step) {
    const size_t size = std::min(step, bytes.size() - done);
    copy(buffer_, bytes.data() + done, size);
    stream.use();
    trainer_.max_on_gpu(size);
    copy(bytes.data() + done, buffer_, size);
  }
  return failure;
}

std::exception_ptr GpuChunkedGather::complete(const ChunkedGather::Parts& parts,
                                              gpu::Stream& stream) {
  if (group_.size() == 1) return nullptr;
  Rounds rounds(parts, group_.rank(), bucket_bytes_);
  const size_t chunk = align_up(static_cast<int64_t>(rounds.chunk()));
  reserve(chunk * (parts.size() + 1), stream.device());
  std::exception_ptr failure;
  cuda::Batches copies;
  const auto flush = [&] {
    try {
      stream.launch(std::exchange(copies, {}));
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  };
  const size_t mine = chunk * parts.size();
  rounds.run(
      buffer_ + mine, buffer_,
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
