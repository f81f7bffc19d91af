#include "trainer_side/store/exchange.h"

#include <cstring>

#include "sync/base/log.h"

namespace weightsync::trainer_side {

/// `ranges` values of TensorByteRange follow. The answer is batches of pieces, each after its size.
/// An empty batch ends it.
struct ShardExchange::Request {
  uint64_t are_changes = 0;
  uint64_t ranges = 0;
};

/// `bytes` bytes follow: the piece's values, or its encoded changes.
struct ShardExchange::PieceHeader {
  uint64_t range = 0;  // an index into the request
  int64_t offset = 0;  // within the tensor
  int64_t size = 0;
  int64_t bytes = 0;
};

namespace {

constexpr size_t kExchangeBatch = 1 << 20;
// A rank may first answer all other ranks.
constexpr double kSecondsInQueue = 600;

// Returns the parts of `wanted` that this rank sends. Their slot is `number`.
void add_held_chunks(const HeldVersion& held, const TensorByteRange& wanted, size_t number,
                     std::vector<Chunk>& chunks) {
  const int64_t size = size_of(held.manifest().at(wanted.tensor).dtype);
  const int64_t end = wanted.offset + wanted.size;
  for (const OutputRange& output : held.outputs->at(wanted.tensor)) {
    if (output.is_copy()) continue;
    const int64_t skipped =
        output.lines > 1 ? (wanted.offset / size - output.first) / output.pitch : 0;
    for (int64_t i = std::max<int64_t>(skipped, 0); i < output.lines; ++i) {
      const OutputRange line = output.line(i, size);
      const int64_t from = std::max(line.first * size, wanted.offset);
      const int64_t to = std::min(line.end() * size, end);
      if (from >= end) break;
      if (from < to)
        chunks.push_back({number, from, to - from, line.at + from - line.first * size});
    }
  }
}

}  // namespace

ShardExchange::ShardExchange(SocketGroup& socket_group, double timeout)
    : rank_(socket_group.rank()), timeout_(timeout), peers_(1) {
  if (socket_group.size() == 1) return;
  const std::string host = socket_group.host_addresses().at(rank_);
  peers_ = socket_group.all_gather_json([&] {
    acceptor_.emplace(Listener::tcp(host));
    return Json{{"host", host}, {"port", acceptor_->address()}, {"key", acceptor_->key()}};
  });
  thread_ = std::jthread([this] { answer_ranks(); });
}

void ShardExchange::offer(std::shared_ptr<const ExchangedVersion> version) {
  const std::lock_guard lock(mutex_);
  offered_.swap(version);
}

void ShardExchange::answer(bool are_changes, std::span<const TensorByteRange> wanted,
                           const TakeBatch& take) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const ExchangedVersion> version = offered_;
  lock.unlock();
  if (!version) throw Error("no version is being stored");
  const HeldVersion& held = *version->held;
  std::vector<std::byte> batch;
  const auto add = [&](const Chunk& chunk, std::span<const std::byte> bytes) {
    const PieceHeader header{chunk.slot, chunk.offset, chunk.size, std::ssize(bytes)};
    for (const std::span<const std::byte> part :
         {std::span<const std::byte>(std::as_bytes(std::span(&header, 1))), bytes})
      batch.insert(batch.end(), part.begin(), part.end());
    if (batch.size() < kExchangeBatch) return;
    take(batch);
    batch.clear();
  };
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < wanted.size(); ++i) add_held_chunks(held, wanted[i], i, chunks);
  if (are_changes) {
    const DeltaSplit split = split_deltas(
        chunks, held.delta ? std::span(held.delta->spans) : std::span<const CodedChunk>(),
        [&](size_t range) { return version->basis.at(wanted[range].tensor); });
    for (const Chunk& chunk : split.raw) add(chunk, {});
    for (const CodedChunk& chunk : split.deltas) {
      if (chunk.coded) add(chunk, chunk.bytes());
    }
  } else {
    const std::shared_ptr<SnapshotReader> reader = readers_.borrow();
    const SnapshotReader::Reading reading(*reader);
    for (const Chunk& chunk : chunks) {
      int64_t done = 0;
      reader->read(*held.snapshot, chunk.at, chunk.size, gpu::soon(), [&](auto bytes) {
        for (size_t size = 0; !bytes.empty(); bytes = bytes.subspan(size)) {
          size = std::min(bytes.size(), kExchangeBatch);
          const auto length = static_cast<int64_t>(size);
          add(chunk.part(std::exchange(done, done + length), length), bytes.first(size));
        }
      });
    }
  }
  if (!batch.empty()) take(batch);
}

void ShardExchange::answer_ranks() {
  const Interrupt::Scope scope(&ended_);
  while (!ended_.is_raised()) {
    try {
      Socket socket = acceptor_->accept(after(1e9));
      const auto request = socket.receive_value<Request>(after(timeout_));
      std::vector<TensorByteRange> wanted(request.ranges);
      socket.receive(std::as_writable_bytes(std::span(wanted)), after(timeout_));
      answer(request.are_changes != 0, wanted, [&](std::span<const std::byte> batch) {
        const uint64_t size = batch.size();
        socket.send(std::as_bytes(std::span(&size, 1)), batch, after(timeout_));
      });
      socket.send_value(uint64_t{0}, after(timeout_));
    } catch (const std::exception& error) {
      if (!ended_.is_raised())
        log::warning("rank ", rank_, " cannot give its shards to another rank: ", error.what());
    }
  }
}

void ShardExchange::fetch(bool are_changes, std::span<const TensorByteRange> wanted,
                          const TakePiece& take) {
  if (wanted.empty()) return;
  const TakeBatch take_batch = [&](std::span<const std::byte> batch) {
    for (PieceHeader header; batch.size() >= sizeof header;
         batch = batch.subspan(sizeof header + header.bytes)) {
      std::memcpy(&header, batch.data(), sizeof header);
      const bool fits = header.range < wanted.size() && header.bytes >= 0 && header.size > 0 &&
                        header.bytes <= std::ssize(batch.subspan(sizeof header)) &&
                        header.offset >= wanted[header.range].offset &&
                        header.offset + std::max(header.size, header.bytes) <=
                            wanted[header.range].offset + wanted[header.range].size;
      if (!fits) throw Error("it has sent bytes that were not asked for");
      take(header, batch.subspan(sizeof header, header.bytes));
    }
  };
  answer(are_changes, wanted, take_batch);
  std::vector<std::byte> batch;
  // Each rank begins with its next neighbour, so that they do not all wait for the same rank.
  for (size_t distance = 1; distance < peers_.size(); ++distance) {
    const size_t rank = (rank_ + distance) % peers_.size();
    const Json& peer = peers_[rank];
    try {
      Socket socket = Socket::dial_tcp(peer["host"], peer["port"], peer["key"], after(timeout_));
      const Request request{are_changes ? 1U : 0U, wanted.size()};
      const Deadline deadline = after(timeout_ + kSecondsInQueue);
      socket.send(std::as_bytes(std::span(&request, 1)), std::as_bytes(wanted), deadline);
      while (const auto size = socket.receive_value<uint64_t>(deadline)) {
        batch.resize(size);
        socket.receive(batch, deadline);
        take_batch(batch);
      }
    } catch (const Error& error) {
      throw restated(error, cat("rank ", rank_, " cannot fetch the shards of rank ", rank, ": "));
    }
  }
}

void ShardExchange::fetch_values(std::span<const TensorByteRange> wanted,
                                 std::span<std::byte* const> places) {
  int64_t missing = 0;
  for (const TensorByteRange& range : wanted) missing += range.size;
  fetch(false, wanted, [&](const PieceHeader& piece, std::span<const std::byte> bytes) {
    std::ranges::copy(bytes, places[piece.range] + (piece.offset - wanted[piece.range].offset));
    missing -= std::ssize(bytes);
  });
  if (missing != 0) throw Error("the ranks' shards do not add up to whole tensors");
}

void ShardExchange::fetch_changes(std::span<const TensorByteRange> wanted,
                                  const TakeChanges& take) {
  fetch(true, wanted, [&](const PieceHeader& piece, std::span<const std::byte> coded) {
    take({wanted[piece.range].tensor, piece.offset, piece.size}, coded);
  });
}

}  // namespace weightsync::trainer_side
