#include "trainer_side/checkpoint/shard_writer.h"

#include <cstring>

#include "sync/base/host_id.h"
#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

constexpr size_t kLargestRelayedPart = 4 << 20;

// Precedes a file's name and bytes on the way towards rank 0. An empty message ends a rank's batch.
struct RelayHeader {
  int64_t offset = 0;
  uint32_t name_size = 0;
  uint32_t kind = 0;
};

}  // namespace

ShardWriter::ShardWriter(SocketGroup& socket_group, Disk& disk, Path draft)
    : socket_group_(socket_group), disk_(disk), draft_(std::move(draft)) {
  std::error_code unseen;
  const bool is_first = socket_group_.rank() == 0;
  const HostId host = host_id();
  sees_draft_ = is_first || std::filesystem::is_directory(draft_, unseen);
  is_on_first_host_ = socket_group_.bitwise_or(is_first ? host : HostId()) == host;
}

// Network file systems lose writes that two hosts make to one page.
bool ShardWriter::writes_itself(Kind kind) const {
  return sees_draft_ && (kind == kOwn || is_on_first_host_);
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
  if (writes_itself(kind)) return write_here(file, kind, bytes, offset);
  do {
    const auto part = bytes.first(std::min(bytes.size(), kLargestRelayedPart));
    const RelayHeader header{offset, static_cast<uint32_t>(file.size()), kind};
    const std::string head =
        std::string(reinterpret_cast<const char*>(&header), sizeof header) + file;
    socket_group_.send_to_parent(std::as_bytes(std::span(head)), part);
    bytes = bytes.subspan(part.size());
    offset += std::ssize(part);
  } while (!bytes.empty());
}

bool ShardWriter::link(const Path& source, const std::string& file) {
  return writes_itself(kOwn) && disk_.hard_link(source, draft_ / file);
}

void ShardWriter::relay() {
  for (size_t child = 0; child < socket_group_.children(); ++child) {
    for (std::string message; !(message = socket_group_.receive_from_child(child)).empty();) {
      RelayHeader header;
      std::memcpy(&header, message.data(), std::min(sizeof header, message.size()));
      const std::string file = message.substr(sizeof header, header.name_size);
      write(file, static_cast<Kind>(header.kind),
            std::as_bytes(std::span(message)).subspan(sizeof header + file.size()), header.offset);
    }
  }
  if (socket_group_.rank() > 0) socket_group_.send_to_parent({});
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
