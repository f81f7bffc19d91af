#include "sync/transport/mapped_snapshots.h"

#include "sync/base/error.h"

// Mappings are destroyed only after the lock is released, because their attachments may be Python
// objects.
namespace weightsync {
namespace {

constexpr uint64_t kMostPooled = 64;

struct SnapshotHeader {
  uint64_t id;
  int64_t size;
  uint64_t pooled;  // how many ids follow
  uint64_t sequence;
  uint64_t has_check_table;  // if so, its descriptor follows the snapshot's
};

}  // namespace

void send_snapshot(Socket& socket, const Shipment& shipment, Deadline deadline) {
  const Snapshot& snapshot = *shipment.snapshot;
  const SnapshotHeader header{snapshot.id, snapshot.memory->size(), shipment.pooled.size(),
                              shipment.sequence, shipment.check_table ? 1U : 0U};
  socket.send(std::as_bytes(std::span(&header, 1)), std::as_bytes(std::span(shipment.pooled)),
              deadline);
  socket.send_descriptor(snapshot.file, deadline);
  if (shipment.check_table) socket.send_descriptor(*shipment.check_table, deadline);
}

std::shared_ptr<MappedSnapshot> MappedSnapshots::receive_snapshot(Socket& socket, const Map& map,
                                                                  Deadline deadline) {
  const auto [id, size, count, sequence, has_check_table] =
      socket.receive_value<SnapshotHeader>(deadline);
  if (count > kMostPooled) throw damaged_frame();
  std::vector<uint64_t> pooled(count);
  socket.receive(std::as_writable_bytes(std::span(pooled)), deadline);
  Fd file = socket.receive_descriptor(deadline);
  Fd check_table = has_check_table != 0 ? socket.receive_descriptor(deadline) : Fd();

  std::vector<std::shared_ptr<MappedSnapshot>> evicted;
  const std::lock_guard lock(mutex_);
  for (auto at = mapped_snapshots_.begin(); at != mapped_snapshots_.end();) {
    const bool stays = at->first == id || std::ranges::find(pooled, at->first) != pooled.end();
    if (!stays) evicted.push_back(at->second);
    at = stays ? std::next(at) : mapped_snapshots_.erase(at);
  }
  std::shared_ptr<MappedSnapshot>& mapped = mapped_snapshots_[id];
  if (!mapped || *mapped->is_detached) {
    evicted.push_back(mapped);
    mapped = std::make_shared<MappedSnapshot>(MappedSnapshot{map(file, size)});
    if (!mapped->pages->device().is_gpu()) mapped->file = std::make_shared<Fd>(std::move(file));
  }
  if (std::exchange(mapped->sequence, sequence) != sequence || check_table)
    mapped->check_table = std::move(check_table);
  return mapped;
}

void MappedSnapshots::clear() {
  decltype(mapped_snapshots_) evicted;
  const std::lock_guard lock(mutex_);
  evicted.swap(mapped_snapshots_);
}

void MappedChunkReader::take(FrameReader& /*frames*/, const Chunk& chunk) {
  const std::shared_ptr<Memory>& pages = mapped_->pages;
  if (!chunk.lies_within(pages->size())) throw Error("a chunk lies outside its snapshot");
  if (sink_.adopt(chunk, mapped_)) return;
  if (!pages->device().is_gpu()) return copy_to_sink(chunk, *pages, sink_);
  sink_.copy({&chunk, 1}, pages, nullptr);
}

}  // namespace weightsync
