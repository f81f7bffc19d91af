#include "trainer_side/capture/digest_reducer.h"

namespace weightsync::trainer_side {
namespace {

// The values that the ranks sum for each tensor: the digest's lanes, followed by these flags.
enum Field : uint8_t { kNaN = kDigestLanes, kInfinite, kOverflows, kFields };

// Throws if a tensor holds NaN or infinity. A constant buffer, such as a mask, may hold infinities.
// A buffer that has changed since its first capture, such as a running mean, may not.
void require_finite(const Manifest& manifest, const std::vector<std::string>& digests,
                    const std::vector<int64_t>& totals,
                    const DigestReducer::Digests& first_digests) {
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

// Collective. Sums every tensor's fields over the ranks, and throws any rank's failure on all
// ranks.
std::vector<int64_t> add_up(Group& group, const Manifest& manifest,
                            const CpuCapturer::Result& result) {
  std::vector<int64_t> totals;
  totals.reserve(manifest.size() * kFields + 1);
  for (size_t i = 0; i < manifest.size(); ++i) {
    const TensorStats& stat = result.stats[i];
    totals.insert(totals.end(), stat.sum.lanes.begin(), stat.sum.lanes.end());
    for (const bool found :
         {stat.has_nan(), !stat.is_finite_in(DType::kF32), !stat.is_finite_in(manifest[i].dtype)})
      totals.push_back(found ? 1 : 0);
  }
  totals.push_back(result.failure ? 1 : 0);
  group.sum(totals);
  if (totals.back() > 0) {
    group.run_on_all([&] {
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

std::vector<std::string> DigestReducer::operator()(Group& group, const Manifest& manifest,
                                                   const CpuCapturer::Result& result) {
  const std::vector<int64_t> totals = add_up(group, manifest, result);
  std::vector<std::string> digests = digests_in(totals, manifest);
  require_finite(manifest, digests, totals, first_digests_);
  for (size_t i = 0; i < manifest.size(); ++i) {
    if (manifest[i].role == Role::kBuffer)
      first_digests_.try_emplace({manifest[i].name(), manifest[i].dtype}, digests[i]);
  }
  return digests;
}

}  // namespace weightsync::trainer_side
