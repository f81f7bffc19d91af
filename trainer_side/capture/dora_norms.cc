#include "trainer_side/capture/dora_norms.h"

namespace weightsync::trainer_side {
namespace {

// Whether ranks exchange partial sums for all lines. Otherwise a rank exchanges at most two: the
// rows within which its shard begins and ends.
bool shares_all(const ModelTensor& tensor, const Adapter& adapter) {
  return adapter.transposed || tensor.sharding.may_have_boxes();
}

int64_t shared_lines(const ModelTensor& tensor, const Adapter& adapter) {
  return shares_all(tensor, adapter) ? adapter.outputs() : 2;
}

// An adapter's memory holds the sums of its lines, then each rank's partial sums of shared lines,
// then the gains of its lines.
int64_t bytes_of(const ModelTensor& tensor, const Adapter& adapter, int ranks) {
  if (!adapter.magnitude) return 0;
  const int64_t sums = adapter.outputs() + ranks * shared_lines(tensor, adapter);
  return align_up(sums * int64_t{sizeof(SquareSum)} + adapter.outputs() * int64_t{sizeof(float)});
}

std::vector<Range> lines_shared_by(const ModelTensor& tensor, const Adapter& adapter,
                                   const Shard& shard) {
  if (shard.count == 0 || shard.elements() == tensor.info.count()) return {};
  const Range lines = lines_of(adapter, shard);
  if (shares_all(tensor, adapter)) return {lines};
  std::vector<Range> cut;
  if (shard.first % adapter.columns() != 0) cut.push_back({lines.first, 1});
  if (shard.end() % adapter.columns() != 0 && (cut.empty() || lines.count > 1))
    cut.push_back({lines.end() - 1, 1});
  return cut;
}

}  // namespace

Range lines_of(const Adapter& adapter, const Range& elements) {
  if (elements.count == 0) return {};
  return adapter.transposed ? Range{0, adapter.outputs()} : elements.over(adapter.columns());
}

int64_t norm_bytes(const ModelTensor& tensor, int ranks) {
  int64_t bytes = 0;
  for (const Adapter& adapter : tensor.adapters) bytes += bytes_of(tensor, adapter, ranks);
  return bytes;
}

NormWork DoraNorms::work(NormWork::Kind kind, const LoraBatch::Job& job, size_t adapter) const {
  const std::vector<Adapter>& adapters = job.tensor->adapters;
  std::byte* at = memory_ + job.norms_at;
  for (size_t i = 0; i < adapter; ++i) at += bytes_of(*job.tensor, adapters[i], batch_.ranks());
  const Adapter& own = adapters[adapter];
  auto* sums = reinterpret_cast<SquareSum*>(at);
  return {.kind = kind,
          .sums = sums,
          .gains = reinterpret_cast<float*>(sums + own.outputs() +
                                            batch_.ranks() * shared_lines(*job.tensor, own)),
          .columns = own.columns(),
          .by_column = own.transposed};
}

void DoraNorms::share(const LoraBatch::Job& job, size_t adapter, Sharing& sharing) const {
  const Adapter& own = job.tensor->adapters[adapter];
  const Range mine = lines_of(own, job.shard);
  NormWork addition = work(NormWork::kAdd, job, adapter);
  for (int rank = 0; rank < batch_.ranks(); ++rank) {
    SquareSum* received = addition.sums + own.outputs() + rank * shared_lines(*job.tensor, own);
    for (const Range& lines : lines_shared_by(*job.tensor, own, batch_.shard(job, rank))) {
      const bool is_own = rank == batch_.rank();
      const std::span sums(is_own ? addition.sums + lines.first : received, lines.count);
      sharing.parts[rank].push_back(std::as_writable_bytes(sums));
      received += lines.count;
      if (is_own || lines.end() <= mine.first || mine.end() <= lines.first) continue;
      addition.first = lines.first;
      addition.count = lines.count;
      addition.in = std::as_bytes(sums).data();
      sharing.additions.push_back(addition);
    }
  }
}

DoraNorms::Sharing DoraNorms::sharing() const {
  Sharing sharing{ChunkedGather::Parts(batch_.ranks())};
  for (const LoraBatch::Job& job : batch_.jobs()) {
    for (size_t i = 0; i < job.tensor->adapters.size(); ++i) {
      if (job.tensor->adapters[i].magnitude) share(job, i, sharing);
    }
  }
  return sharing;
}

}  // namespace weightsync::trainer_side
