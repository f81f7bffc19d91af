// Builds one rank's object of a delta. docs/formats.md has its layout.
#pragma once

#include "sync/store/format.h"
#include "trainer_side/store/exchange.h"

namespace weightsync::trainer_side {

class DeltaPartBuilder {
 public:
  /// Fetches the changes in this rank's share of the blocks. The arguments must outlive it.
  DeltaPartBuilder(ShardExchange& exchange, const BlockGrid& grid, int rank, int ranks);

  DeltaPart size() const;
  /// Fetches the blocks that need their new values, and returns the object.
  std::vector<std::byte> finish();

 private:
  struct Block {
    std::vector<std::byte> coded;
    bool needs_values = false;
  };
  /// Does the constructor's work for the blocks from `begin` to `end`.
  void add_changes(int64_t begin, int64_t end);
  int64_t stored_size_of(size_t i) const;

  ShardExchange& exchange_;
  const BlockGrid& grid_;
  const int64_t first_;
  std::vector<Block> blocks_;
};

}  // namespace weightsync::trainer_side
