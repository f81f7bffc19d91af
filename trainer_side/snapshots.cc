#include "trainer_side/snapshots.h"

namespace weightsync {
namespace {

// Fresh pages are slow to fill, so the spare that a lagging save left is kept for a few versions.
constexpr int kSpareLifetime = 3;

// What the ranks add up for each tensor: the digest's lanes, then these.
enum Field : uint8_t { kNaN = kDigestLanes, kInfinite, kOverflows, kFields };

// Returns the snapshot's size. A piece is as far from a cache line as in a whole, aligned tensor.
int64_t lay_out(Captured& captured, const Deal& deal, int rank, bool shared) {
  int64_t size = 0;
  for (size_t i = 0; i < captured.manifest.size(); ++i) {
    const TensorInfo& info = captured.manifest[i];
    const Range range = deal.piece(i, rank);
    Captured::Piece piece{range.first * size_of(info.dtype), range.count * size_of(info.dtype)};
    piece.at = size + (shared ? piece.offset : piece.offset % kAlignment);
    size = align_up(shared ? size + info.bytes() : piece.at + piece.size);
    captured.pieces.push_back(piece);
  }
  return std::max<int64_t>(size, 1);
}

// A buffer that is constant, such as a mask, may hold infinities. A running mean that has gained
// one may not.
void require_finite(const Captured& captured, const std::vector<int64_t>& totals,
                    const Snapshots::Digests& first_digests) {
  const Manifest& manifest = captured.manifest;
  std::string first;
  int more = 0;
  for (size_t i = 0; i < manifest.size(); ++i) {
    const int64_t* total = &totals[i * kFields];
    if (total[kNaN] == 0 && total[kOverflows] == 0) continue;
    if (total[kNaN] == 0 && manifest[i].role == Role::kBuffer) {
      const auto earlier = first_digests.find({manifest[i].name(), manifest[i].dtype});
      if (earlier == first_digests.end() || earlier->second == captured.digests[i]) continue;
    }
    if (!first.empty()) {
      ++more;
    } else if (total[kNaN] > 0 || total[kInfinite] > 0) {
      first = cat(manifest[i].name(), " holds ", total[kNaN] > 0 ? "NaN" : "infinity");
    } else {
      first = cat(manifest[i].name(), " holds a value that overflows ", name_of(manifest[i].dtype),
                  " to infinity");
    }
  }
  if (first.empty()) return;
  throw Error(Error::kNonFinite,
              more == 0 ? first : cat(first, ", and ", more, " more tensors are not finite"));
}

// Collective.
std::vector<int64_t> add_up(Group& group, const Manifest& manifest,
                            const Capturer::Result& result) {
  std::vector<int64_t> totals;
  totals.reserve(manifest.size() * kFields + 1);
  for (size_t i = 0; i < manifest.size(); ++i) {
    const Tally& tally = result.tallies[i];
    totals.insert(totals.end(), tally.sum.lanes.begin(), tally.sum.lanes.end());
    for (const bool found : {tally.has_nan(), !tally.is_finite_in(DType::kF32),
                             !tally.is_finite_in(manifest[i].dtype)})
      totals.push_back(found ? 1 : 0);
  }
  totals.push_back(result.failure ? 1 : 0);
  group.sum(totals);
  if (totals.back() > 0) {
    group.agree([&] {
      if (result.failure) std::rethrow_exception(result.failure);
    });
  }
  return totals;
}

std::vector<std::string> digests_in(const std::vector<int64_t>& totals, const Manifest& manifest) {
  std::vector<std::string> digests;
  for (size_t i = 0; i < manifest.size(); ++i) {
    DigestSum sum;
    for (int j = 0; j < kDigestLanes; ++j)
      sum.lanes[j] = static_cast<uint32_t>(totals[i * kFields + j]);
    digests.push_back(manifest[i].digest(sum));
  }
  return digests;
}

}  // namespace

uint64_t Snapshots::leased() const {
  uint64_t bits = 0;
  for (size_t i = 0; i < pool_.size(); ++i) {
    if (pool_[i].snapshot.use_count() > 1) bits |= uint64_t{1} << i;
  }
  return bits;
}

void Snapshots::note_leases(uint64_t leased) {
  for (size_t i = 0; i < pool_.size(); ++i) pool_[i].leased = (leased >> i & 1) != 0;
}

std::vector<uint64_t> Snapshots::ids() const {
  std::vector<uint64_t> ids;
  ids.reserve(pool_.size());
  for (const Pooled& pooled : pool_) ids.push_back(pooled.snapshot->id);
  return ids;
}

void Snapshots::retire(uint64_t id) {
  std::erase_if(pool_, [&](const Pooled& pooled) { return pooled.snapshot->id == id; });
}

std::shared_ptr<Snapshot> Snapshots::take(const std::string& layout, int64_t size, bool shared) {
  if (std::exchange(layout_, layout) != layout) pool_.clear();
  std::shared_ptr<Snapshot> taken;
  for (Pooled& pooled : pool_) {
    pooled.passed_over = pooled.leased || !taken ? 0 : pooled.passed_over + 1;
    if (!pooled.leased && !taken) taken = pooled.snapshot;
  }
  std::erase_if(pool_, [](const Pooled& pooled) { return pooled.passed_over > kSpareLifetime; });
  if (taken) return taken;

  taken = std::make_shared<Snapshot>(Snapshot{.id = ++last_id_});
  if (shared) taken->file = crew_.common_file(size);
  crew_.agree(
      [&] { taken->memory = shared ? Mapping::shared(taken->file) : Mapping::anonymous(size); });
  pool_.push_back({taken});
  return taken;
}

std::shared_ptr<const Captured> Snapshots::capture(const Roll& roll, Manifest encodings,
                                                   bool shared) {
  const Deal deal(roll.model, roll.positions, Deal::kDealtOut);
  const auto captured = std::make_shared<Captured>(Captured{std::move(encodings)});
  const int64_t size = lay_out(*captured, deal, crew_.rank(), shared);
  captured->snapshot =
      take(cat(roll.layout_hash, manifest_hash(captured->manifest), shared), size, shared);

  std::vector<Target> targets;
  targets.reserve(captured->pieces.size());
  for (size_t i = 0; i < captured->pieces.size(); ++i) {
    targets.push_back({i, captured->snapshot->memory->data() + captured->pieces[i].at,
                       captured->manifest[i].dtype});
  }
  const Manifest& manifest = captured->manifest;
  const auto totals = add_up(crew_, manifest, capturer_.capture(roll.model, deal, targets));
  captured->digests = digests_in(totals, manifest);
  require_finite(*captured, totals, first_digests_);
  for (size_t i = 0; i < manifest.size(); ++i) {
    if (manifest[i].role == Role::kBuffer)
      first_digests_.try_emplace({manifest[i].name(), manifest[i].dtype}, captured->digests[i]);
  }
  return captured;
}

}  // namespace weightsync
