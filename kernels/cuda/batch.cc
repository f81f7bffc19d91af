#include "kernels/cuda/batch.h"

namespace weightsync::cuda {
namespace {

int64_t parts_of(int64_t count, int64_t part) {
  return (count + part - 1) / part;
}

int64_t tiles_of(const Job& job) {
  const Run& run = job.run;
  if (job.kind == Job::kElements) return parts_of(run.count, kElementTile);
  if (job.kind == Job::kSpread) return parts_of(run.first % kOctet + run.count, kSpreadTile);
  if (job.kind == Job::kFlat)
    return parts_of(run.first + run.count, kFlatTile) - run.first / kFlatTile;
  const int64_t columns = job.update.columns;
  return parts_of(run.count / columns, kTileRows) * parts_of(columns, kTileColumns);
}

Run as_words(const Run& run) {
  const int64_t words = size_of(run.from) / 2;
  if (words == 0) return {run.in, DType::kU8, run.out, DType::kU8, run.first, run.count};
  return {run.in, DType::kU16, run.out, DType::kU16, run.first * words, run.count * words};
}

}  // namespace

void Batches::capture(const Run& run, const LowRank* update, TensorStats* stat) {
  if (run.from == DType::kF64 || run.from == DType::kC64)
    return add(Job::kElements, run, nullptr, stat);
  if (!is_castable(run.from) && size_of(run.from) > 2) return copy(run, stat);

  const int64_t grain = update != nullptr ? update->columns : kOctet;
  if (run.count == 0 || grain % kOctet != 0) return add(Job::kElements, run, update, stat);
  const int64_t last = run.first + run.count;
  const int64_t begin = std::min(parts_of(run.first, grain) * grain, last);
  const int64_t end = std::max(last / grain * grain, begin);
  add(Job::kElements, run.part(run.first, begin), update, stat);
  add(update != nullptr ? Job::kMerge : Job::kFlat, run.part(begin, end), update, stat);
  add(Job::kElements, run.part(end, last), update, stat);
}

void Batches::copy(const Run& run, TensorStats* stat) {
  capture(as_words(run), nullptr, stat);
}

void Batches::move(std::byte* to, const std::byte* from, int64_t size) {
  const auto address = reinterpret_cast<uintptr_t>(to);
  const int width = (address | reinterpret_cast<uintptr_t>(from) | size) % 2 == 0 ? 2 : 1;
  const DType dtype = width == 2 ? DType::kU16 : DType::kU8;
  // Numbered like this, the octets are aligned in `to`.
  const auto first = static_cast<int64_t>(address / width % kOctet);
  capture({from, dtype, to, dtype, first, size / width}, nullptr, nullptr);
}

void Batches::pack(std::byte* to, const std::byte* from, int64_t first, int64_t size, Gaps gaps) {
  if (gaps.gap == 0) return move(to, from, size);
  const auto addresses = reinterpret_cast<intptr_t>(to) | reinterpret_cast<intptr_t>(from);
  const int width = (addresses | first | size | gaps.run | gaps.gap) % 2 == 0 ? 2 : 1;
  const DType dtype = width == 2 ? DType::kU16 : DType::kU8;
  add(Job::kSpread, {from, dtype, to, dtype, first / width, size / width}, nullptr, nullptr,
      {gaps.run / width, gaps.gap / width});
}

void Batches::digest(const Run& run, int64_t index, Gaps gaps, TensorStats* stat) {
  if (gaps.gap == 0) return copy({run.in, run.from, nullptr, run.from, index, run.count}, stat);
  const int64_t words = parts_of(size_of(run.from), 2);
  add(Job::kSpread, as_words(run), nullptr, stat, gaps.times(words), index * words);
}

void Batches::add(Job::Kind kind, const Run& run, const LowRank* update, TensorStats* stat,
                  Gaps gaps, int64_t index) {
  if (run.count == 0) return;
  if (batches_.empty() || batches_.back().size == Batch::kMostJobs) batches_.emplace_back();
  Batch& batch = batches_.back();
  const Job job{run,
                update != nullptr ? *update : LowRank(),
                stat,
                static_cast<uint8_t>(size_of(run.from)),
                static_cast<uint8_t>(size_of(run.to)),
                kind,
                gaps,
                index};
  batch.ends[batch.size] = (batch.size == 0 ? 0 : batch.tiles()) + tiles_of(job);
  batch.jobs[batch.size++] = job;
  batch.merges |= kind == Job::kMerge;
}

}  // namespace weightsync::cuda
