// The sink of a worker that takes part in a fan-out.
#pragma once

#include <map>

#include "server_side/fan_out/chunk_queue.h"
#include "server_side/fan_out/peer_sender.h"
#include "server_side/staging/staging.h"

namespace weightsync::server_side {

/// Hands each chunk to a Staging, counts it, and passes it on once it has landed. All that it
/// passes on makes one shipment, which ends with this object.
class ForwardingSink final : public ChunkSink {
 public:
  /// `downstream` may be null. `deadline` is for the shipment to it. `peer_progress` is set if the
  /// chunks come from a peer, and then notes each chunk.
  ForwardingSink(Staging& staging, PeerSender* downstream, uint64_t sequence, Deadline deadline,
                 LastProgress* peer_progress = nullptr);
  ~ForwardingSink() override;
  ForwardingSink(const ForwardingSink&) = delete;
  ForwardingSink& operator=(const ForwardingSink&) = delete;

  /// Returns whether as many bytes have come as a version has.
  bool is_whole() const { return bytes_ == staging_.expected_bytes(); }

  bool adopt(const Chunk& /*chunk*/, const std::shared_ptr<MappedSnapshot>& /*mapped*/) override {
    return false;
  }
  std::byte* reserve(const Chunk& chunk) override;
  void mark_written(const Chunk& chunk) override;
  void take_delta(const Chunk& chunk, int64_t coded_size, const Read& read) override;
  /// A version from a peer may have to start again, on the same base.
  bool work_ahead() override {
    return (!is_from_peer() || !staging_.overwrites_base()) && staging_.work_ahead();
  }
  bool copies_on_gpu() const override { return staging_.copies_on_gpu(); }
  gpu::SharedEvent copy(std::span<const Chunk> chunks, const std::shared_ptr<Memory>& from,
                        const gpu::Event* ready) override;
  void settle(Deadline deadline) override { staging_.settle(deadline); }

 private:
  bool is_from_peer() const { return peer_progress_ != nullptr; }
  void count(const Chunk& chunk);
  void note_landed(const Chunk& chunk);

  Staging& staging_;
  std::shared_ptr<ChunkQueue> queue_;  // null if there is no downstream peer
  LastProgress* peer_progress_;
  std::atomic<int64_t> bytes_ = 0;
  std::mutex mutex_;
  /// If the staging has no buffer: where each chunk that is reserved lies, by slot and offset.
  std::map<std::pair<uint64_t, int64_t>, const std::byte*> reserved_;
};

}  // namespace weightsync::server_side
