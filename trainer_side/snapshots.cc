#include "trainer_side/snapshots.h"

namespace weightsync::trainer_side {
namespace {

// Fresh pages are slow to fill, so the spare that a lagging save left is kept for a few versions.
constexpr int kSpareLifetime = 3;

// What the ranks add up for each tensor: the digest's lanes, then these.
enum Field : uint8_t { kNaN = kDigestLanes, kInfinite, kOverflows, kFields };

// A buffer that is constant, such as a mask, may hold infinities. A running mean that has gained
// one may not.
void require_finite(const Manifest& manifest, const std::vector<std::string>& digests,
                    const std::vector<int64_t>& totals, const Snapshots::Digests& first_digests) {
  std::string first;
  int more = 0;
  for (size_t i = 0; i < manifest.size(); ++i) {
    const int64_t* total = &totals[i * kFields];
    if (total[kNaN] == 0 && total[kOverflows] == 0) continue;
    if (total[kNaN] == 0 && manifest[i].role == Role::kBuffer) {
      const auto earlier = first_digests.find({manifest[i].name(), manifest[i].dtype});
      if (earlier == first_digests.end() || earlier->second == digests[i]) continue;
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

void allocate(Snapshot& snapshot, int64_t size, Placement placement, Device device) {
  if (placement == Placement::kSharedHost) {
    snapshot.memory = Mapping::shared(snapshot.file);
    if (device.is_gpu()) snapshot.memory = gpu::pin(device.index, snapshot.memory);
  } else if (!device.is_gpu()) {
    snapshot.memory = Mapping::anonymous(size);
  } else if (placement == Placement::kAnywhere) {
    snapshot.memory = gpu::allocate_or_pin(device.index, size);
  } else {
    try {
      snapshot.memory = gpu::allocate(device.index, size, &snapshot.file);
    } catch (const Error& error) {
      throw Error(
          cat(error.what(), ". With the transport shm or tcp, the snapshot can be on the host"));
    }
  }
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

std::shared_ptr<Snapshot> Snapshots::take(int64_t size, Placement placement, Device device) {
  std::shared_ptr<Snapshot> taken;
  for (Pooled& pooled : pool_) {
    pooled.passed_over = pooled.leased || !taken ? 0 : pooled.passed_over + 1;
    if (!pooled.leased && !taken) taken = pooled.snapshot;
  }
  std::erase_if(pool_, [](const Pooled& pooled) { return pooled.passed_over > kSpareLifetime; });
  if (taken) return taken;

  taken = std::make_shared<Snapshot>(Snapshot{.id = ++last_id_});
  if (placement == Placement::kSharedHost) taken->file = crew_.common_file(size);
  crew_.agree([&] { allocate(*taken, size, placement, device); });
  pool_.push_back({taken});
  return taken;
}

std::vector<std::string> Snapshots::judge(const Manifest& manifest,
                                          const Capturer::Result& result) {
  const std::vector<int64_t> totals = add_up(crew_, manifest, result);
  std::vector<std::string> digests = digests_in(totals, manifest);
  require_finite(manifest, digests, totals, first_digests_);
  for (size_t i = 0; i < manifest.size(); ++i) {
    if (manifest[i].role == Role::kBuffer)
      first_digests_.try_emplace({manifest[i].name(), manifest[i].dtype}, digests[i]);
  }
  return digests;
}

Snapshots::Capture Snapshots::capture(const Roll& roll, const SharedForm& form,
                                      Placement placement) {
  const Model& model = roll.model;
  const Deal deal(model, roll.positions, Deal::kDealtOut);
  const std::string layout = cat(roll.layout_hash, form->hash, static_cast<int>(placement));
  if (layout != layout_) {
    order_ = std::make_shared<Order>(
        order_for_snapshot(model, form, deal, crew_.rank(), placement == Placement::kSharedHost));
    pool_.clear();
    layout_ = layout;
  }
  const std::shared_ptr<Snapshot> snapshot = take(order_->floors.back(), placement, model.device);
  const auto verdict = std::make_shared<std::promise<std::vector<std::string>>>();
  const auto captured = std::make_shared<Captured>(
      Captured{order_, snapshot, model.device.is_gpu(), verdict->get_future()});
  const std::byte* origin = snapshot->memory->data();
  if (!captured->is_early) {
    verdict->set_value(
        judge(form->manifest, capturers_.on_host.capture(model, deal, *order_, origin)));
    return {captured, nullptr};
  }

  const auto stream = std::make_shared<gpu::Stream>(model.device.index, model.stream);
  stream->hold(snapshot->memory);
  const auto queued = capturers_.on_gpu.capture(model, deal, *order_, origin, *stream, tallies_);
  snapshot->progress.clear();
  for (const auto& [next, mark] : queued.buckets)
    snapshot->progress.push_back({order_->floors[next], mark});
  return {captured, [this, captured, verdict, stream, queued](Deadline deadline) {
            Capturer::Result result{std::vector<Tally>(captured->manifest().size()),
                                    queued.failure};
            try {
              stream->drain(deadline);
              std::ranges::copy(queued.tallies(), result.tallies.begin());
            } catch (const std::exception&) {
              if (!result.failure) result.failure = std::current_exception();
            }
            try {
              verdict->set_value(judge(captured->manifest(), result));
            } catch (const std::exception&) {
              verdict->set_exception(std::current_exception());
            }
          }};
}

}  // namespace weightsync::trainer_side
