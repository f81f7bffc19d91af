#include "sync/store/slice_reader.h"

#include <cstring>
#include <numeric>

#include "kernels/cpu/parallel.h"
#include "kernels/delta.h"
#include "sync/base/interrupt.h"
#include "sync/store/delta_blocks.h"

namespace weightsync {
namespace {

constexpr int64_t kLargestAnchorRequest = 8 << 20;

// The bytes of one block that any of the worker's slots needs.
struct BlockPiece {
  int64_t block = 0;
  TensorByteRange whole;  // the block
  int64_t begin = 0;      // within the tensor, as is `end`
  int64_t end = 0;

  size_t size() const { return end - begin; }
};

std::vector<std::byte> encode_differences(std::span<const std::byte> differences) {
  DeltaWriter writer;
  const size_t words = differences.size() / 2;
  for (size_t word = 0; word < words; ++word) {
    for (uint64_t four = 0; word + 4 <= words; word += 4) {
      std::memcpy(&four, &differences[2 * word], sizeof four);
      if (four != 0) break;
    }
    uint16_t difference = 0;
    if (word < words) std::memcpy(&difference, &differences[2 * word], sizeof difference);
    if (difference != 0) writer.add({static_cast<uint32_t>(word), difference});
  }
  return writer.finish();
}

class SliceReader {
 public:
  SliceReader(const Store& store, const StoreReadRequest& read, std::span<const RegionMap> slots,
              ChunkSink& sink)
      : objects_(store.objects()),
        read_(read),
        index_(store.index_of(read.anchor)),
        manifest_(index_->tensors.manifest),
        grid_(manifest_),
        slots_(slots),
        slots_of_(manifest_.size()),
        sink_(sink) {
    for (size_t slot = 0; slot < read.sources.size(); ++slot) {
      const int64_t source = read.sources[slot];
      if (source == StoreReadRequest::kNoSource) continue;
      if (slot >= slots.size() || source < 0 || source >= std::ssize(manifest_))
        throw Error("the anchor does not fit the engine's slots");
      slots_of_[source].push_back(slot);
    }
    for (size_t tensor = 0; tensor < manifest_.size(); ++tensor) add_pieces(tensor);
  }

  void run() {
    std::vector<int64_t> blocks(pieces_.size());
    std::ranges::transform(pieces_, blocks.begin(), &BlockPiece::block);
    deltas_.emplace(objects_, grid_, read_.deltas, blocks);
    if (read_.reads_anchor) return read_anchor();
    cpu::parallel_for(cpu::thread_share(), std::ssize(pieces_),
                      [&](int64_t i) { give_changes(i); });
  }

 private:
  int64_t element_size(const BlockPiece& piece) const {
    return size_of(manifest_[piece.whole.tensor].dtype);
  }

  void add_pieces(size_t tensor) {
    const TensorInfo& info = manifest_[tensor];
    if (slots_of_[tensor].empty() || info.is_kept) return;
    const int64_t size = size_of(info.dtype);
    for (int64_t offset = 0; offset < info.bytes(); offset += kStoreBlockBytes) {
      const TensorByteRange whole{tensor, offset,
                                  std::min(kStoreBlockBytes, info.bytes() - offset)};
      BlockPiece piece{grid_.block_at(tensor, offset), whole, INT64_MAX, 0};
      for (const size_t slot : slots_of_[tensor]) {
        const RegionMap& map = slots_[slot];
        const int64_t first = map.before(offset / size);
        const int64_t end = map.before((offset + whole.size) / size);
        if (first == end) continue;
        piece.begin = std::min(piece.begin, map.stripes(first, 1).front().index * size);
        piece.end = std::max(piece.end, (map.stripes(end - 1, 1).front().index + 1) * size);
      }
      if (piece.end > 0) pieces_.push_back(piece);
    }
  }

  // Calls `visit` with the chunk of each slot that has some of the piece.
  void for_each_chunk(const BlockPiece& piece,
                      const std::function<void(const Chunk&)>& visit) const {
    const int64_t size = element_size(piece);
    for (const size_t slot : slots_of_[piece.whole.tensor]) {
      const int64_t first = slots_[slot].before(piece.begin / size);
      const int64_t count = slots_[slot].before(piece.end / size) - first;
      if (count > 0) visit({slot, first * size, count * size});
    }
  }

  // Copies a chunk's bytes out of the piece's bytes.
  void pack(const BlockPiece& piece, const std::byte* from, const Chunk& chunk,
            std::byte* to) const {
    const int64_t size = element_size(piece);
    for (const Stripe& stripe :
         slots_[chunk.slot].stripes(chunk.offset / size, chunk.size / size)) {
      std::byte* packed = to + (stripe.first * size - chunk.offset);
      const std::byte* spread = from + (stripe.index * size - piece.begin);
      stripe.gaps.for_each_run(stripe.first, stripe.count,
                               [&](int64_t done, int64_t at, int64_t n) {
                                 std::memcpy(packed + done * size, spread + at * size, n * size);
                               });
    }
  }

  void give_values(const BlockPiece& piece, const std::byte* values) {
    for_each_chunk(piece, [&](const Chunk& chunk) {
      pack(piece, values, chunk, sink_.reserve(chunk));
      sink_.mark_written(chunk);
    });
  }

  void give_delta(const Chunk& chunk, std::span<const std::byte> coded) {
    sink_.take_delta(chunk, std::ssize(coded),
                     [&](std::span<std::byte> into) { std::ranges::copy(coded, into.begin()); });
  }

  // Several deltas become one, as their differences add up.
  void give_changes(size_t i) {
    const BlockPiece& piece = pieces_[i];
    const std::optional<std::span<const std::byte>> single = deltas_->only_changes_of(i);
    const auto is_as_stored = [&](const Chunk& chunk) {
      return single && (single->empty() || chunk.size == piece.whole.size);
    };
    thread_local std::vector<std::byte> sums;
    thread_local std::vector<std::byte> packed;
    std::optional<bool> are_values;
    for_each_chunk(piece, [&](const Chunk& chunk) {
      if (is_as_stored(chunk)) return give_delta(chunk, *single);
      if (!are_values) {
        sums.assign(piece.size(), std::byte());
        are_values = deltas_->apply(i, piece.begin - piece.whole.offset, sums);
      }
      if (*are_values) return;
      packed.resize(chunk.size);
      pack(piece, sums.data(), chunk, packed.data());
      give_delta(chunk, encode_differences(packed));
    });
    if (are_values.value_or(false)) give_values(piece, sums.data());
  }

  int64_t place_of(const BlockPiece& piece) const {
    return index_->places[piece.whole.tensor].offset + piece.begin;
  }
  size_t file_of(const BlockPiece& piece) const { return index_->places[piece.whole.tensor].file; }

  void read_anchor() {
    std::vector<size_t> order(pieces_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(
        order, {}, [&](size_t i) { return std::pair(file_of(pieces_[i]), place_of(pieces_[i])); });
    struct Request {
      size_t file = 0;
      int64_t begin = 0;
      int64_t end = 0;
      std::vector<size_t> pieces;
    };
    std::vector<Request> requests;
    for (const size_t i : order) {
      const int64_t begin = place_of(pieces_[i]);
      const int64_t end = begin + pieces_[i].end - pieces_[i].begin;
      const bool joins = !requests.empty() && requests.back().file == file_of(pieces_[i]) &&
                         begin >= requests.back().end &&
                         begin - requests.back().end <= kLargestSkippedGap &&
                         end - requests.back().begin <= kLargestAnchorRequest;
      if (!joins) requests.push_back({file_of(pieces_[i]), begin});
      requests.back().end = end;
      requests.back().pieces.push_back(i);
    }
    in_parallel_requests(requests.size(), [&](size_t number) {
      const Request& request = requests[number];
      std::vector<std::byte> bytes(request.end - request.begin);
      objects_.read(path_in_anchor(read_.anchor, index_->files[request.file]), request.begin,
                    bytes);
      for (const size_t i : request.pieces) {
        const BlockPiece& piece = pieces_[i];
        const std::span values =
            std::span(bytes).subspan(place_of(piece) - request.begin, piece.size());
        deltas_->apply(i, piece.begin - piece.whole.offset, values);
        give_values(piece, values.data());
      }
    });
  }

  ObjectStorage& objects_;
  const StoreReadRequest& read_;
  const std::shared_ptr<const AnchorIndex> index_;
  const Manifest& manifest_;
  const BlockGrid grid_;
  const std::span<const RegionMap> slots_;
  std::vector<std::vector<size_t>> slots_of_;  // for each of the version's tensors
  ChunkSink& sink_;
  std::vector<BlockPiece> pieces_;  // in the order of their blocks
  std::optional<DeltaBlocks> deltas_;
};

class StoreReceiver final : public TransportReceiver {
 public:
  StoreReceiver(std::shared_ptr<const Store> store, StoreReadRequest read,
                const std::vector<RegionMap>& slots)
      : store_(std::move(store)), read_(std::move(read)), slots_(slots) {}

  std::string address() const override { return ""; }
  void accept(int /*senders*/, Deadline /*deadline*/) override {}
  void receive(uint64_t /*sequence*/, ChunkSink& sink, Deadline deadline) override {
    const Interrupt::Scope scope(&aborted_);
    is_reading_ = true;
    read_slices(*store_, read_, slots_, sink);
    sink.settle(deadline);
    is_reading_ = false;
  }
  bool connected() const override { return !aborted_.is_raised(); }
  void abort() override { aborted_.raise(); }
  // Each call to the store has a deadline of its own.
  bool has_received() override { return is_reading_ && connected(); }

 private:
  const std::shared_ptr<const Store> store_;
  const StoreReadRequest read_;
  const std::vector<RegionMap>& slots_;
  Interrupt aborted_;
  std::atomic<bool> is_reading_ = false;
};

}  // namespace

void read_slices(const Store& store, const StoreReadRequest& read, std::span<const RegionMap> slots,
                 ChunkSink& sink) {
  SliceReader(store, read, slots, sink).run();
}

Transport store_transport() {
  return {.name = "store",
          .placement = Placement::kAnywhere,
          .maps_snapshot = false,
          .crosses_hosts = true,
          .sends_by_kernel = false,
          .listen = nullptr,
          .dial = nullptr};
}

std::unique_ptr<TransportReceiver> store_receiver(std::shared_ptr<const Store> store,
                                                  StoreReadRequest read,
                                                  const std::vector<RegionMap>& slots) {
  return std::make_unique<StoreReceiver>(std::move(store), std::move(read), slots);
}

}  // namespace weightsync
