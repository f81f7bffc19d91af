#include "trainer_side/checkpoint/shard_writer.h"

#include <fstream>

#include "trainer_side/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

constexpr size_t kLargestParcel = 4 << 20;

// The file's name and the bytes follow. One with no name ends a rank's turn.
struct Parcel {
  int64_t offset = 0;
  uint32_t name_size = 0;
  uint32_t size = 0;
  uint64_t kind = 0;
};

}  // namespace

Scribe::Scribe(Crew& crew, Disk& disk, Path draft)
    : crew_(crew), disk_(disk), draft_(std::move(draft)) {
  std::error_code unseen;
  Reach mine{std::filesystem::is_directory(draft_, unseen)};
  std::ifstream("/proc/sys/kernel/random/boot_id").read(mine.host.data(), std::ssize(mine.host));
  reaches_ = crew_.gather(mine);
}

// Network file systems lose writes that two hosts make to one page.
bool Scribe::writes_itself(int rank, Kind kind) const {
  return rank == 0 ||
         (reaches_[rank].sees_draft && (kind == kOwn || reaches_[rank].host == reaches_[0].host));
}

void Scribe::write_here(const std::string& file, Kind kind, std::span<const std::byte> bytes,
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

void Scribe::write(const std::string& file, Kind kind, std::span<const std::byte> bytes,
                   int64_t offset) {
  if (writes_itself(crew_.rank(), kind)) return write_here(file, kind, bytes, offset);
  do {
    const auto part = bytes.first(std::min(bytes.size(), kLargestParcel));
    const Parcel parcel{offset, static_cast<uint32_t>(file.size()),
                        static_cast<uint32_t>(part.size()), kind};
    crew_.send_to_first(std::as_bytes(std::span(&parcel, 1)), std::as_bytes(std::span(file)));
    crew_.send_to_first(part);
    bytes = bytes.subspan(part.size());
    offset += std::ssize(part);
  } while (!bytes.empty());
}

bool Scribe::link(const Path& source, const std::string& file) {
  return writes_itself(crew_.rank(), kOwn) && disk_.hard_link(source, draft_ / file);
}

void Scribe::relay() {
  Parcel parcel;
  if (!writes_itself(crew_.rank(), kCommon))
    crew_.send_to_first(std::as_bytes(std::span(&parcel, 1)));
  std::vector<std::byte> bytes;
  for (int rank = 1; crew_.rank() == 0 && rank < crew_.size(); ++rank) {
    while (!writes_itself(rank, kCommon)) {
      crew_.receive_from(rank, std::as_writable_bytes(std::span(&parcel, 1)));
      if (parcel.name_size == 0) break;
      std::string file(parcel.name_size, ' ');
      bytes.resize(parcel.size);
      crew_.receive_from(rank, std::as_writable_bytes(std::span(file)));
      crew_.receive_from(rank, bytes);
      write_here(file, static_cast<Kind>(parcel.kind), bytes, parcel.offset);
    }
  }
}

void Scribe::finish() {
  relay();
  crew_.agree([&] {
    if (failure_) std::rethrow_exception(failure_);
    for (auto& [name, file] : files_) disk_.sync(file);
  });
  files_.clear();
}

}  // namespace weightsync::trainer_side
