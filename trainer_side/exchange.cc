#include "trainer_side/exchange.h"

#include <cstring>

namespace weightsync {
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

}  // namespace

void Exchange::complete(const Parts& parts) {
  if (group_.size() == 1) return;
  size_t longest = 0;
  std::vector<Cursor> cursors;
  for (const auto& stream : parts) {
    size_t length = 0;
    for (const std::span<std::byte> part : stream) length += part.size();
    longest = std::max(longest, length);
    cursors.push_back({stream});
  }
  const size_t share =
      std::min<size_t>(longest, std::max<int64_t>(bucket_bytes_ / group_.size(), 1));
  if (share > mine_.size()) {
    group_.agree([&] {
      all_.resize(share * parts.size());
      mine_.resize(share);
    });
  }
  for (size_t done = 0; done < longest; done += share) {
    const size_t size = std::min(share, longest - done);
    cursors[group_.rank()].advance(size, [&](std::span<std::byte> bytes, size_t at) {
      std::memcpy(&mine_[at], bytes.data(), bytes.size());
    });
    group_.all_gather(std::span(mine_).first(size), std::span(all_).first(size * parts.size()));
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (rank == group_.rank()) continue;
      cursors[rank].advance(size, [&](std::span<std::byte> bytes, size_t at) {
        std::memcpy(bytes.data(), &all_[rank * size + at], bytes.size());
      });
    }
  }
}

}  // namespace weightsync
