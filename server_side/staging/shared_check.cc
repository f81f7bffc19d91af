#include "server_side/staging/shared_check.h"

#include <fcntl.h>
#include <unistd.h>

#include <numeric>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "sync/transport/check_table.h"

namespace weightsync::server_side {
namespace {

// The snapshot's tensors in pieces, in the order of their addresses. A task is a run of pieces.
struct SnapshotPieces {
  SnapshotPieces(const Manifest& slots, const WeightBuffer& buffer) {
    std::vector<size_t> order(slots.size());
    std::iota(order.begin(), order.end(), 0);
    if (!std::ranges::is_sorted(buffer.offsets))
      std::ranges::sort(order, {}, [&](size_t slot) { return buffer.offsets[slot]; });
    int64_t filled = 0;
    for (const size_t slot : order) {
      const int64_t size = size_of(slots[slot].dtype);
      const int64_t count = slots[slot].count();
      for (int64_t first = 0; first < count; first += kCheckedPieceBytes / size) {
        const int64_t at = buffer.offsets[slot] + first * size;
        const int64_t length = std::min(kCheckedPieceBytes / size, count - first);
        pieces.push_back({slot, first, length, buffer.memory->data() + at});
        layout =
            split_mix(layout + split_mix(at + split_mix(first + split_mix(length * 16 + size))));
        filled += length * size;
        if (filled < kCheckedPieceBytes) continue;
        task_bounds.push_back(pieces.size());
        filled = 0;
      }
    }
    task_bounds.push_back(pieces.size());
  }

  int64_t tasks() const { return std::ssize(task_bounds) - 1; }

  std::vector<ElementRange> pieces;
  std::vector<size_t> task_bounds{0};
  uint64_t layout = 0;
};

// Whether Linux says that no page of the mapping is this process's own copy.
bool has_only_file_pages(const Memory& memory) {
  constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62;
  constexpr uint64_t kOfAFile = uint64_t{1} << 61;
  constexpr int64_t kPagesAtOnce = 8192;
  const Fd page_map(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const int64_t page_size = sysconf(_SC_PAGESIZE);
  const int64_t first = std::bit_cast<intptr_t>(memory.data()) / page_size;
  const int64_t pages = (memory.size() + page_size - 1) / page_size;
  std::atomic<bool> has_only = true;
  cpu::parallel_for(cpu::thread_share(), (pages + kPagesAtOnce - 1) / kPagesAtOnce, [&](int64_t i) {
    std::vector<uint64_t> entries(std::min(kPagesAtOnce, pages - i * kPagesAtOnce));
    const ssize_t size = std::ssize(entries) * 8;
    const auto is_own = [](uint64_t entry) {
      return (entry & kPresentOrSwapped) != 0 && (entry & kOfAFile) == 0;
    };
    if (pread(page_map.get(), entries.data(), size, (first + i * kPagesAtOnce) * 8) != size ||
        std::ranges::any_of(entries, is_own))
      has_only = false;
  });
  return has_only;
}

// Returns the table that this engine can share, or else one of its own.
std::shared_ptr<Mapping> table_for(const SnapshotPieces& work, const Memory& snapshot,
                                   const Fd& file) {
  const auto size = static_cast<int64_t>(sizeof(CheckTableHeader) +
                                         work.pieces.size() * sizeof(SharedDigestEntry));
  if (!file || !cannot_shrink(file) || !has_only_file_pages(snapshot))
    return Mapping::anonymous(size);
  std::shared_ptr<Mapping> table;
  try {
    table = Mapping::shared(file);
  } catch (const Error&) {
    return Mapping::anonymous(size);
  }
  if (table->size() < size) return Mapping::anonymous(size);
  uint64_t found = 0;
  std::atomic_ref(reinterpret_cast<CheckTableHeader*>(table->data())->layout)
      .compare_exchange_strong(found, work.layout);
  return found == 0 || found == work.layout ? table : Mapping::anonymous(size);
}

}  // namespace

// Two engines may write the result of one piece at the same time. They write the same values.
std::vector<DigestSum> sum_snapshot(const Manifest& slots, const WeightBuffer& buffer,
                                    const Fd& table) {
  const SnapshotPieces work(slots, buffer);
  const std::shared_ptr<Mapping> memory = table_for(work, *buffer.memory, table);
  auto* const header = reinterpret_cast<CheckTableHeader*>(memory->data());
  auto* const results = reinterpret_cast<SharedDigestEntry*>(header + 1);
  const auto run_task = [&](size_t task) {
    for (size_t i = work.task_bounds[task]; i < work.task_bounds[task + 1]; ++i) {
      const std::atomic_ref is_done(results[i].is_done);
      if (is_done.load(std::memory_order_acquire) != 0) continue;
      const auto& [slot, first, count, data] = work.pieces[i];
      results[i].sum = cpu::digest(data, slots[slot].dtype, first, count);
      is_done.store(1, std::memory_order_release);
    }
  };
  const int threads = cpu::thread_share();
  cpu::parallel_for(threads, std::min<int64_t>(threads, work.tasks()), [&](int64_t /*thread*/) {
    const std::atomic_ref next(header->next_task);
    for (uint64_t task = next++; std::cmp_less(task, work.tasks()); task = next++) run_task(task);
  });
  // Other engines may have begun tasks that they have not finished.
  for (int64_t task = 0; task < work.tasks(); ++task) run_task(task);
  std::vector<DigestSum> sums(slots.size());
  for (size_t i = 0; i < work.pieces.size(); ++i) sums[work.pieces[i].tensor] += results[i].sum;
  return sums;
}

}  // namespace weightsync::server_side
