#include "trainer_side/checkpoint/shard_writer.h"

#include <fstream>

#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

constexpr size_t kLargestRelayedPart = 4 << 20;

// Precedes a file's name and bytes on the way to rank 0. A header with no name ends a rank's batch.
struct RelayHeader {
  int64_t offset = 0;
  uint32_t name_size = 0;
  uint32_t size = 0;
  uint64_t kind = 0;
};

}  // namespace

ShardWriter::ShardWriter(SocketGroup& socket_group, Disk& disk, Path draft)
    : socket_group_(socket_group), disk_(disk), draft_(std::move(draft)) {
  std::error_code unseen;
  RankAccess mine{std::filesystem::is_directory(draft_, unseen)};
  std::ifstream("/proc/sys/kernel/random/boot_id").read(mine.host.data(), std::ssize(mine.host));
  access_ = socket_group_.gather(mine);
}

// Network file systems lose writes that two hosts make to one page.
bool ShardWriter::writes_itself(int rank, Kind kind) const {
  return rank == 0 ||
         (access_[rank].sees_draft && (kind == kOwn || access_[rank].host == access_[0].host));
}

void ShardWriter::write_here(const std::string& file, Kind kind, std::span<const std::byte> bytes,
                             int64_t offset) {
  attempt(failure_, [&] {
    auto found = files_.find(file);
    if (found == files_.end()) {
      const File::Mode mode = kind == kOwn ? File::kCreate : File::kWrite;
      found = files_.emplace(file, disk_.open(draft_ / file, mode)).first;
    }
    disk_.write(found->second, bytes, offset);
  });
}

void ShardWriter::write(const std::string& file, Kind kind, std::span<const std::byte> bytes,
                        int64_t offset) {
  if (writes_itself(socket_group_.rank(), kind)) return write_here(file, kind, bytes, offset);
  do {
    const auto part = bytes.first(std::min(bytes.size(), kLargestRelayedPart));
    const RelayHeader header{offset, static_cast<uint32_t>(file.size()),
                             static_cast<uint32_t>(part.size()), kind};
    socket_group_.send_to_first(std::as_bytes(std::span(&header, 1)),
                                std::as_bytes(std::span(file)));
    socket_group_.send_to_first(part);
    bytes = bytes.subspan(part.size());
    offset += std::ssize(part);
  } while (!bytes.empty());
}

bool ShardWriter::link(const Path& source, const std::string& file) {
  return writes_itself(socket_group_.rank(), kOwn) && disk_.hard_link(source, draft_ / file);
}

void ShardWriter::relay() {
  RelayHeader header;
  if (!writes_itself(socket_group_.rank(), kCommon))
    socket_group_.send_to_first(std::as_bytes(std::span(&header, 1)));
  std::vector<std::byte> bytes;
  for (int rank = 1; socket_group_.rank() == 0 && rank < socket_group_.size(); ++rank) {
    while (!writes_itself(rank, kCommon)) {
      socket_group_.receive_from(rank, std::as_writable_bytes(std::span(&header, 1)));
      if (header.name_size == 0) break;
      std::string file(header.name_size, ' ');
      bytes.resize(header.size);
      socket_group_.receive_from(rank, std::as_writable_bytes(std::span(file)));
      socket_group_.receive_from(rank, bytes);
      write_here(file, static_cast<Kind>(header.kind), bytes, header.offset);
    }
  }
}

void ShardWriter::finish() {
  relay();
  socket_group_.run_on_all([&] {
    if (failure_) std::rethrow_exception(failure_);
    for (auto& [name, file] : files_) disk_.sync(file);
  });
  files_.clear();
}

}  // namespace weightsync::trainer_side
