// Finds and applies a delta's changes. To find them, each thread compares four consecutive octets.
#pragma once

#include "kernels/cuda/changes.h"
#include "kernels/cuda/octet.h"

namespace weightsync::cuda {

constexpr int kComparedOctets = FindChanges::kTile / kElementTile;
constexpr int kCountGroup = 16;  // threads

struct ChangesShared {
  std::array<uint32_t, kThreads> counts;
  std::array<uint32_t, kThreads / kCountGroup> group_counts;
  uint32_t first;
};

/// Reads an octet. Unlike `load`, it may read what this launch writes. Words from `count` on are
/// zeros.
WEIGHTSYNC_DEVICE Octet<2> read_words(const std::byte* at, int64_t count) {
  Octet<2> octet;
  if (count >= kOctet && Octet<2>::is_aligned(at)) {
    const Quad quad = *reinterpret_cast<const Quad*>(at);
    WEIGHTSYNC_UNROLL
    for (int i = 0; i < 4; ++i) octet.registers[i] = quad[i];
  } else {
    WEIGHTSYNC_UNROLL
    for (int i = 0; i < kOctet; ++i)
      octet.set(i, i < count ? reinterpret_cast<const uint16_t*>(at)[i] : 0);
  }
  return octet;
}

WEIGHTSYNC_DEVICE void write_words(const Octet<2>& octet, std::byte* at, int64_t count) {
  if (count >= kOctet) return octet.write(at, Octet<2>::is_aligned(at));
  WEIGHTSYNC_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    if (i < count) store(at + 2 * i, static_cast<uint16_t>(octet[i]));
  }
}

using Differences = std::array<Octet<2>, kComparedOctets>;

/// Copies the thread's words, which begin at `first`, and returns how many have changed.
WEIGHTSYNC_DEVICE uint32_t compare(const FindChanges& work, int64_t first, Differences& found) {
  Differences now{};
  found = {};
  WEIGHTSYNC_UNROLL
  for (int j = 0; j < kComparedOctets; ++j) {
    const int64_t at = first + j * kOctet;
    if (at >= work.words) continue;
    now[j] = read_words(work.now + 2 * at, work.words - at);
    found[j] = read_words(work.before + 2 * at, work.words - at);
  }
  uint32_t total = 0;
  WEIGHTSYNC_UNROLL
  for (int j = 0; j < kComparedOctets; ++j) {
    const Octet<2> before = found[j];
    uint32_t count = 0;
    WEIGHTSYNC_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      found[j].set(i, (now[j][i] - before[i]) & 0xffff);
      count += now[j][i] != before[i] ? 1 : 0;
    }
    const int64_t at = first + j * kOctet;
    if (at < work.words && (count > 0 || work.out != work.before))
      write_words(now[j], work.out + 2 * at, work.words - at);
    total += count;
  }
  return total;
}

template <typename Block>
WEIGHTSYNC_DEVICE FindChanges::Listing claim_room(Block& block, const FindChanges& work,
                                                  uint32_t count) {
  if (count == 0) return {};
  if (count <= FindChanges::kMostInTile) {
    const uint64_t first = block.claim(work.claimed, count);
    if (first + count <= work.room) return {static_cast<uint32_t>(first), count};
  }
  return {FindChanges::Listing::kUnlisted, count};
}

/// Steps: each thread compares its words and counts its changes. The counts are summed by group,
/// and thread 0 claims that many list entries. Each thread then writes its changes at its prefix
/// sum.
template <typename Block>
WEIGHTSYNC_DEVICE void run_tile(Block& block, ChangesShared& shared, const FindChanges& work,
                                uint32_t tile) {
  constexpr int kOwn = kComparedOctets * kOctet;
  constexpr int kGroups = kThreads / kCountGroup;
  typename Block::template PerThread<Differences> differences;
  block.each([&](int thread) {
    shared.counts[thread] =
        compare(work, int64_t{tile} * FindChanges::kTile + thread * kOwn, differences[thread]);
  });
  block.sync();
  block.each([&](int thread) {
    if (thread >= kGroups) return;
    uint32_t count = 0;
    for (int i = 0; i < kCountGroup; ++i) count += shared.counts[thread * kCountGroup + i];
    shared.group_counts[thread] = count;
  });
  block.sync();
  block.each([&](int thread) {
    if (thread != 0) return;
    uint32_t count = 0;
    for (int i = 0; i < kGroups; ++i) count += shared.group_counts[i];
    const FindChanges::Listing listing = claim_room(block, work, count);
    work.listings[tile] = listing;
    shared.first = listing.first;
  });
  block.sync();
  block.each([&](int thread) {
    if (shared.first == FindChanges::Listing::kUnlisted || shared.counts[thread] == 0) return;
    ListedChange* next = work.list + shared.first;
    for (int i = 0; i < thread / kCountGroup; ++i) next += shared.group_counts[i];
    for (int i = thread / kCountGroup * kCountGroup; i < thread; ++i) next += shared.counts[i];
    WEIGHTSYNC_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const auto difference = static_cast<uint16_t>(differences[thread][i / kOctet][i % kOctet]);
      if (difference != 0) *next++ = {static_cast<uint16_t>(thread * kOwn + i), difference};
    }
  });
}

template <typename Block>
WEIGHTSYNC_DEVICE void run_tile(Block& block, ChangesShared& /*shared*/, const AddChanges& work,
                                uint32_t tile) {
  block.each([&](int thread) {
    const AddChanges::Tile own = work.tiles[tile];
    for (uint32_t i = thread; i < own.count; i += kThreads) {
      const ListedChange change = own.first[i];
      uint16_t& word = reinterpret_cast<uint16_t*>(own.words)[change.word];
      word = work.is_reversed ? word - change.difference : word + change.difference;
    }
  });
}

}  // namespace weightsync::cuda
