// A version stored as its differences from the previous one: deltas for some chunks, and new values
// for the others.
#pragma once

#include <deque>
#include <mutex>

#include "sync/base/error.h"
#include "sync/tensor/manifest.h"
#include "sync/transport/transport.h"

namespace weightsync::server_side {

/// The change to `size` bytes of a slot, from byte `offset`. `bytes` holds an encoded delta, which
/// is empty if nothing has changed, or else the new values.
struct Edit {
  size_t slot = 0;
  int64_t offset = 0;
  int64_t size = 0;
  bool is_delta = false;
  std::vector<std::byte> bytes;
};

/// Collects a version's edits as they arrive.
class EditList {
 public:
  explicit EditList(const Manifest& slots);

  /// `add_delta`, `add_values` and `take_one` are thread-safe. The caller must have checked that
  /// the chunk fits its slot.
  void add_delta(const Chunk& chunk, int64_t coded_size, const ChunkSink::Read& read);
  /// Returns the memory into which the caller writes the chunk's values.
  std::byte* add_values(const Chunk& chunk);
  /// Removes and returns the oldest edit. Only for a list that holds nothing but deltas.
  std::optional<Edit> take_one();
  /// Copies each leader's edits to the slots that take the same bytes (see leaders_among).
  void copy_to_followers(const std::vector<size_t>& leaders);

  std::deque<Edit> take() { return std::exchange(edits_, {}); }

 private:
  void spend(int64_t size);
  std::byte* add(Edit edit);

  std::mutex mutex_;
  std::deque<Edit> edits_;
  int64_t bytes_left_ = 0;  // of the slots' total size; only repeated chunks can exceed it
};

/// All edits of one version, on the device of its slots.
class Edits {
 public:
  virtual ~Edits() = default;
  /// Reads `base` again, and returns what the edited ranges would add to each slot's digest sum.
  /// Throws if a delta is damaged.
  virtual std::vector<DigestSum> preview(const std::vector<TensorView>& base) = 0;
  /// Applies the edits to `views`, which must not overlap. Call `preview` first. Afterwards the
  /// edits are reversed, so that applying them again restores the old values.
  virtual void apply(const std::vector<TensorView>& views) = 0;
};

Error damaged_delta(const TensorInfo& slot);

}  // namespace weightsync::server_side
