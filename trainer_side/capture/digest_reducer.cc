#include "trainer_side/capture/digest_reducer.h"

#include <cstring>

namespace weightsync::trainer_side {
namespace {

enum StatFlag : uint32_t { kNaN = 1, kInfinite = 2, kOverflows = 4 };
constexpr int kStatFlagBits = 3;

// What some ranks have found in one tensor. A rank reports only the tensors that it holds a part
// of, in order. A report on the tensor after the last says that a rank has failed.
struct TensorReport {
  uint32_t key = 0;  // the tensor's index, followed by its flags
  DigestSum sum;

  size_t tensor() const { return key >> kStatFlagBits; }
  bool has(StatFlag flag) const { return (key & flag) != 0; }
};
using TensorReports = std::vector<TensorReport>;

std::string bytes_of(const TensorReports& reports) {
  return {reinterpret_cast<const char*>(reports.data()), std::span(reports).size_bytes()};
}

TensorReports reports_in(const std::string& bytes) {
  TensorReports reports(bytes.size() / sizeof(TensorReport));
  bytes.copy(reinterpret_cast<char*>(reports.data()), std::span(reports).size_bytes());
  return reports;
}

TensorReports own_reports(const Manifest& manifest, const CpuCapturer::Result& result,
                          const ReplicaCopies& copies) {
  TensorReports reports;
  for (uint32_t i = 0; i < manifest.size(); ++i) {
    const TensorStats& stat = result.stats[i];
    if (copies.is_copy(i) || (stat.peak == 0 && stat.sum == DigestSum())) continue;
    TensorReport& report = reports.emplace_back(TensorReport{i << kStatFlagBits, stat.sum});
    if (stat.has_nan()) report.key |= kNaN;
    if (!stat.is_finite_in(DType::kF32)) report.key |= kInfinite;
    if (!stat.is_finite_in(manifest[i].dtype)) report.key |= kOverflows;
  }
  if (result.failure) reports.push_back({static_cast<uint32_t>(manifest.size() << kStatFlagBits)});
  return reports;
}

void merge_reports(std::string& lower, const std::string& higher) {
  const TensorReports first = reports_in(lower);
  const TensorReports second = reports_in(higher);
  TensorReports merged;
  merged.reserve(std::max(first.size(), second.size()));
  auto next = first.begin();
  for (TensorReport report : second) {
    for (; next != first.end() && next->tensor() < report.tensor(); ++next) merged.push_back(*next);
    if (next != first.end() && next->tensor() == report.tensor()) {
      report.key |= next->key;
      report.sum += (next++)->sum;
    }
    merged.push_back(report);
  }
  merged.insert(merged.end(), next, first.end());
  lower = bytes_of(merged);
}

// Throws if a tensor holds NaN or infinity. A constant buffer, such as a mask, may hold infinities.
// A buffer that has changed since its first capture, such as a running mean, may not.
void require_finite(const Manifest& manifest, const Digests& digests, const TensorReports& totals,
                    const DigestReducer::ByName& first_digests) {
  std::string first;
  int more = 0;
  for (const TensorReport& total : totals) {
    if (!total.has(kNaN) && !total.has(kOverflows)) continue;
    const TensorInfo& info = manifest[total.tensor()];
    if (!total.has(kNaN) && info.role == Role::kBuffer) {
      const auto earlier = first_digests.find({info.name(), info.dtype});
      if (earlier == first_digests.end() || earlier->second == digests[total.tensor()]) continue;
    }
    if (!first.empty()) {
      ++more;
    } else if (total.has(kNaN) || total.has(kInfinite)) {
      first = cat(info.name(), " holds ", total.has(kNaN) ? "NaN" : "infinity");
    } else {
      first =
          cat(info.name(), " holds a value that overflows ", name_of(info.dtype), " to infinity");
    }
  }
  if (first.empty()) return;
  throw Error(Error::kNonFinite,
              more == 0 ? first : cat(first, ", and ", more, " more tensors are not finite"));
}

}  // namespace

Digests DigestReducer::operator()(SocketGroup& group, const Manifest& manifest,
                                  const CpuCapturer::Result& result, const ReplicaCopies& copies) {
  std::string bytes = bytes_of(own_reports(manifest, result, copies));
  group.all_reduce(bytes, merge_reports);
  const TensorReports totals = reports_in(bytes);
  if (!totals.empty() && totals.back().tensor() == manifest.size()) {
    group.run_on_all([&] {
      if (result.failure) std::rethrow_exception(result.failure);
    });
  }
  std::vector<DigestSum> sums(manifest.size());
  for (const TensorReport& total : totals) sums.at(total.tensor()) = total.sum;
  Digests digests = digests_from(manifest, sums);
  require_finite(manifest, digests, totals, first_digests_);
  copies.require_equal(group, manifest, result.stats);
  for (size_t i = 0; i < manifest.size(); ++i) {
    if (manifest[i].role == Role::kBuffer)
      first_digests_.try_emplace({manifest[i].name(), manifest[i].dtype}, digests[i]);
  }
  return digests;
}

}  // namespace weightsync::trainer_side
