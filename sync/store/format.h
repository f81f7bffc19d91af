// The names and the JSON files of a store. This is a stored format, specified in docs/formats.md.
// Everything here is safe on any input.
#pragma once

#include "sync/checkpoint/metadata.h"
#include "sync/model/version_tensors.h"
#include "sync/protocol/version.h"

namespace weightsync {

constexpr int kStoreFormat = 1;
constexpr const char* kVersionsFolder = "versions";
constexpr const char* kAnchorsFolder = "anchors";
constexpr const char* kDeltasFolder = "deltas";
constexpr const char* kWritersFolder = "writers";
constexpr const char* kAnchorFile = "anchor.json";
constexpr int64_t kLargestStoreFile = 100'000'000;  // of a record or an anchor.json
constexpr int64_t kMostAnchorEvery = 1000;

/// A publisher that writes to a store is named NUMBER-INCARNATION, and a version's *key* is
/// WRITER-SEQUENCE. The numbers have a fixed width, so that keys sort in the order of the versions.
std::string writer_name(int64_t number, const std::string& incarnation);
/// Returns the number that begins a writer's name, a key or an entry's name, or 0 for other text.
int64_t writer_number_in(const std::string& name);
std::string key_of(const std::string& writer, uint64_t sequence);
bool is_key(const std::string& text);

/// An object in the folder `versions`. It holds a VersionRecord, and makes that version visible.
struct StoreEntry {
  /// A rollback has the key of the version that it undoes.
  enum Kind : uint8_t { kAnchor, kDelta, kRollback };

  std::string key;
  Kind kind = kAnchor;

  /// Returns nothing for a name that is not an entry's.
  static std::optional<StoreEntry> named(const std::string& name);
  std::string path() const;
  std::string writer() const;
  std::string incarnation() const;
  uint64_t sequence() const;
  auto operator<=>(const StoreEntry&) const = default;
};

/// One rank's object of a delta. The parts hold consecutive blocks of the version.
struct DeltaPart {
  int64_t blocks = 0;
  int64_t bytes = 0;
};

struct StoredDelta {
  std::string key;   // of the version that it leads to
  std::string base;  // the version digest that it applies to
  std::vector<DeltaPart> parts;

  std::string path_of(size_t part) const;
  int64_t bytes() const;
};
int64_t total_bytes(std::span<const StoredDelta> deltas);

struct VersionRecord {
  std::string key;
  Version version;
  std::string run_id;
  InFlight in_flight = InFlight::kFinish;
  double drain_timeout = kDefaultDrainSeconds;
  std::string anchor;  // the key of the latest anchor, which may be this version
  /// Consecutive deltas, of which the last leads to this version. They may begin before the anchor.
  std::vector<StoredDelta> deltas;
  Digests digests;  // of each of the anchor's tensors

  /// Throws NewerFormat, or another error if the text is damaged.
  static VersionRecord parse(std::string_view text);
  std::string text() const;
  std::span<const StoredDelta> deltas_after_anchor() const;
  /// Returns the fewest deltas that lead here from a version with that digest, if any do.
  std::optional<std::span<const StoredDelta>> deltas_from(const std::string& digest) const;
};

/// Says which tensors an anchor and the deltas after it have, and where the anchor has each.
struct AnchorIndex {
  struct Place {
    size_t file = 0;
    int64_t offset = 0;
  };

  VersionTensors tensors;
  Json adapter;  // as StageRequest::adapter
  std::vector<std::string> files;
  std::vector<Place> places;  // for each tensor; unused if it is kept

  /// Throws as VersionRecord::parse does.
  static AnchorIndex parse(std::string_view text);
  std::string text() const;
};
std::string path_in_anchor(const std::string& key, const std::string& file);

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeltaPart, blocks, bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StoredDelta, key, base, parts)

}  // namespace weightsync
