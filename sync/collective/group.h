// The interface to a group of ranks. Every function here is collective unless it says otherwise.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "sync/base/json.h"
#include "sync/base/mapping.h"

namespace weightsync {

/// A collective itself failed, so the ranks may be out of step. Any other error that a collective
/// function throws is thrown on all ranks.
class GroupError : public Error {
 public:
  using Error::Error;
};

class Group {
 public:
  Group(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Group() = default;
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// `mine` has the same size on all ranks. `all` receives every rank's bytes, in rank order.
  virtual void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) = 0;
  /// Replaces each value with its sum over the ranks.
  virtual void sum(std::span<int64_t> values) = 0;
  /// Replaces each value with its maximum over the ranks. By default, it uses `all_gather`.
  virtual void max(std::span<int32_t> values);
  /// Returns memory that all ranks share. If they cannot share memory, all of them get null.
  virtual std::shared_ptr<Mapping> common_memory(int64_t /*size*/) { return nullptr; }

  /// Not collective: allocates the group's GPU buffer, which replaces any earlier buffer.
  virtual std::byte* gpu_buffer(int /*device*/, size_t /*size*/) {
    throw Error("this group cannot gather on a GPU");
  }
  /// Queues an all-gather on the trainer's stream. Each rank sends `size` bytes from offset `at` of
  /// its GPU buffer, and receives the result at the start of that buffer.
  virtual void all_gather_on_gpu(size_t /*at*/, size_t /*size*/) {}
  /// Likewise queues `max` for the values in the first `size` bytes of the GPU buffer.
  virtual void max_on_gpu(size_t /*size*/) {}

  /// Returns the bitwise OR of all ranks' values.
  template <typename T>
  T bitwise_or(T mine) {
    static_assert(std::has_unique_object_representations_v<T>);
    combine_bits(std::as_writable_bytes(std::span(&mine, 1)));
    return mine;
  }
  bool any(bool mine) { return bitwise_or(mine); }
  void barrier() { any(false); }

  /// Returns how many threads this rank should compute on. The cores are divided among the ranks
  /// that can run on them, which are on this host. Only the first call is collective.
  int thread_share();

  template <typename T>
  std::vector<T> gather(const T& mine) {
    std::vector<T> all(size_);
    all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  /// Runs `step` on this rank. If it threw on any rank, all ranks throw the lowest such rank's
  /// error. Otherwise all ranks return the first result, in rank order, that is not null.
  Json broadcast_result(const std::function<Json()>& step);
  /// Runs `step` on this rank, and shares errors in the same way. There is no result.
  void run_on_all(const std::function<void()>& step);
  /// Runs `step` on this rank, shares errors in the same way, and returns every rank's result.
  std::vector<Json> all_gather_json(const std::function<Json()>& step);

 protected:
  /// One rank's part in `broadcast_result`.
  struct RankResult {
    std::string text;  // empty if the rank has none
    bool is_failure = false;
  };
  /// Returns the lowest rank's failure, or else the lowest rank's answer. By default, this method
  /// and the next use `all_gather`, whose cost grows with the ranks.
  virtual RankResult first_result(RankResult mine);
  virtual void combine_bits(std::span<std::byte> bits);

 private:
  int rank_;
  int size_;
  int core_sharers_ = 0;  // 0 until it is known
};

/// The group of one process: a relay, a push, or a trainer with one rank.
class SingleRankGroup final : public Group {
 public:
  SingleRankGroup() : Group(0, 1) {}
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    std::ranges::copy(mine, all.begin());
  }
  void sum(std::span<int64_t> /*values*/) override {}
};

/// Runs a collective step, and returns the error that all ranks got from it, if any.
std::optional<Error> failure_of(const std::function<void()>& step);

}  // namespace weightsync
