// One version on its way in: where its chunks go, and the proof that they all came and are right.
#pragma once

#include <atomic>
#include <mutex>

#include "server_side/area.h"
#include "sync/transport/transport.h"

namespace weightsync {

class Staging final : public Sink {
 public:
  /// `leaders` is as in Plan. Chunks are written to the contiguous `destinations`, one for each
  /// slot. If there are none, the chunks are adopted where they lie.
  Staging(const Manifest& slots, std::vector<size_t> leaders, std::vector<TensorView> destinations);

  bool adopt(const Chunk& chunk, const std::shared_ptr<Loan>& loan) override;
  std::byte* claim(const Chunk& chunk) override;
  void landed(const Chunk& chunk) override;

  /// After the last chunk. Throws, naming the tensor, unless every byte of every slot came exactly
  /// once and the destination memory has these digests.
  void verify(const std::vector<std::string>& digests);

  /// After `verify`: the trainer's pages, if they were adopted.
  const std::shared_ptr<Area>& adopted() const { return adopted_; }
  /// Whether any destination may have been written.
  bool has_written() const { return has_written_; }

 private:
  void record(const Chunk& chunk);
  void require_coverage();
  void adopt_loan();
  const TensorInfo* first_wrong(const std::vector<std::string>& digests) const;

  const Manifest& slots_;
  std::vector<size_t> leaders_;
  std::vector<TensorView> destinations_;
  std::atomic<bool> has_written_ = false;
  std::shared_ptr<Area> adopted_;

  std::mutex mutex_;
  std::vector<std::vector<std::pair<int64_t, int64_t>>> arrived_;  // byte ranges, by slot
  std::vector<DigestSum> sums_;
  std::shared_ptr<Loan> loan_;
  std::vector<int64_t> loan_offsets_;
};

}  // namespace weightsync
