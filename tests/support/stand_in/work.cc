// Runs kernels for the stand-in. Addresses are looked up only when the work runs, which detects
// memory that was released too soon.
#include "tests/kernels/host_block.h"
#include "tests/support/stand_in/stand_in.h"

namespace weightsync::gpu::driver {
namespace {

using stand_in::reach;

// A factor's origin may lie before its memory, so it is found by an element that is read.
void relocate(Matrix& factor, int64_t row) {
  const int64_t skipped = row * factor.row_stride * size_of(factor.dtype);
  const auto* read =
      std::bit_cast<const std::byte*>(std::bit_cast<intptr_t>(factor.data) + skipped);
  factor.data = std::bit_cast<const std::byte*>(std::bit_cast<intptr_t>(reach(read, 1)) - skipped);
}

void relocate(cuda::Job& job) {
  Run& run = job.run;
  const int64_t read =
      run.out != nullptr ? job.gaps.distance(run.first, run.count - 1) + 1 : run.count;
  run.in = reach(run.in, read * job.from_size);
  if (run.out != nullptr) run.out = reach(run.out, run.count * job.to_size);
  if (job.stat != nullptr) {
    job.stat = reinterpret_cast<TensorStats*>(
        reach(reinterpret_cast<std::byte*>(job.stat), sizeof(TensorStats)));
  }
  if (job.update.rank == 0) return;
  relocate(job.update.left, run.first / job.update.columns);
  relocate(job.update.right, 0);
}

template <typename T>
T* reach_all(T* first, int64_t count) {
  return reinterpret_cast<T*>(
      reach(reinterpret_cast<const std::byte*>(first), count * int64_t{sizeof(T)}));
}

template <typename... Types>
void find(Types*&... pointers) {
  ((pointers = pointers == nullptr ? nullptr : reach_all(pointers, 1)), ...);
}

void relocate(NormWork& work) {
  work.in = reach(work.in, work.count);
  find(work.out, work.sums, work.gains);
}

void relocate(Unpacking& work) {
  find(work.codes, work.out, work.table, work.absmax, work.nested_table, work.nested_absmax,
       work.nested_offset);
}

void relocate(Fp8Work& work) {
  find(work.in, work.out, work.peaks);
}

void run(cuda::FindChanges work) {
  work.now = reach(work.now, 2 * work.words);
  work.before = reach(work.before, 2 * work.words);
  work.out = reach(work.out, 2 * work.words);
  work.listings = reach_all(work.listings, tiles_of(work));
  work.list = reach_all(work.list, work.room);
  find(work.claimed);
  cuda::run_on_host(work);
}

void run(cuda::AddChanges work) {
  const auto* first = reach_all(work.tiles, work.count);
  std::vector tiles(first, first + work.count);
  for (auto& [words, list, count] : tiles) {
    list = reach_all(list, count);
    words = reach(words, 2 * (int64_t{list[count - 1].word} + 1));
  }
  work.tiles = tiles.data();
  cuda::run_on_host(work);
}

}  // namespace

void copy(int /*device*/, Handle stream, std::byte* to, const std::byte* from, int64_t size) {
  stand_in::may_fail("copy");
  stand_in::enqueue(stream, [=] { std::memcpy(reach(to, size), reach(from, size), size); });
}

void zero(int /*device*/, Handle stream, std::byte* data, int64_t size) {
  stand_in::may_fail("clear memory");
  stand_in::enqueue(stream, [=] { std::memset(reach(data, size), 0, size); });
}

void launch(int /*device*/, Handle stream, const cuda::Batch& batch) {
  stand_in::may_fail("launch a kernel");
  stand_in::enqueue(stream, [own = batch]() mutable {
    for (int i = 0; i < own.size; ++i) relocate(own.jobs[i]);
    cuda::run_on_host(own);
  });
}

void launch(int /*device*/, Handle stream, const cuda::StridedCopy& copy) {
  stand_in::may_fail("launch a kernel");
  if (copy.count == 0) stand_in::breach("a kernel was launched with no blocks");
  stand_in::enqueue(stream, [own = copy]() mutable {
    own.strided = reach(own.strided, own.element_size);
    own.packed = reach(own.packed, own.count * own.element_size);
    cuda::run_on_host(own);
  });
}

void launch(int /*device*/, Handle stream, const Step& step) {
  stand_in::may_fail("launch a kernel");
  if (std::visit([](const auto& work) { return work.count == 0; }, step))
    stand_in::breach("a kernel was launched with no blocks");
  stand_in::enqueue(stream, [own = step]() mutable {
    std::visit([](auto& work) { relocate(work); }, own);
    cuda::run_on_host(own);
  });
}

void launch(int /*device*/, Handle stream, const cuda::DeltaStep& step) {
  stand_in::may_fail("launch a kernel");
  if (std::visit([](const auto& work) { return tiles_of(work) == 0; }, step))
    stand_in::breach("a kernel was launched with no blocks");
  stand_in::enqueue(stream, [step] { std::visit([](const auto& work) { run(work); }, step); });
}

}  // namespace weightsync::gpu::driver
