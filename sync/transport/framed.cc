#include "sync/transport/framed.h"

#include <mutex>
#include <thread>

#include "sync/transport/frame.h"
#include "sync/transport/mapped_snapshots.h"

namespace weightsync {

void FramedSender::start(Shipment shipment, Deadline deadline) {
  shipment_ = std::move(shipment);
  socket_.send_value(make_frame(Frame::kBegin, shipment_.sequence), deadline);
  if (is_mapped_) send_snapshot(socket_, shipment_, deadline);
}

void FramedSender::finish(Deadline deadline) {
  const Shipment shipment = std::exchange(shipment_, {});
  try {
    const Frame first = read_frame(socket_, shipment.sequence, {Frame::kCredit}, deadline);
    const Clock::time_point start = Clock::now();
    send_deltas(shipment, deadline);
    send_chunks(shipment, first.chunk.size, deadline);
    while (read_frame(socket_, shipment.sequence, {Frame::kCredit, Frame::kDone}, deadline).kind !=
           Frame::kDone) {
    }
    seconds_taken_ = seconds_since(start);
  } catch (...) {
    abort();  // so that the engine does not wait for the rest
    throw;
  }
}

// Deltas need no credit, because the engine only sets them aside for later. Small deltas are
// batched into one system call.
void FramedSender::send_deltas(const Shipment& shipment, Deadline deadline) {
  constexpr size_t kBatchBytes = 64 << 10;
  std::vector<std::byte> batch;
  for (const CodedChunk& delta : shipment.deltas) {
    const std::span<const std::byte> coded = delta.bytes();
    Frame frame = make_frame(Frame::kChunk, shipment.sequence,
                             {delta.slot, delta.offset, delta.size, std::ssize(coded)});
    frame.encoding = Frame::kDelta;
    const auto header = std::as_bytes(std::span(&frame, 1));
    batch.insert(batch.end(), header.begin(), header.end());
    if (batch.size() + coded.size() < kBatchBytes) {
      batch.insert(batch.end(), coded.begin(), coded.end());
    } else {
      socket_.send(batch, coded, deadline);
      batch.clear();
    }
  }
  if (!batch.empty()) socket_.send(batch, {}, deadline);
}

void FramedSender::send_chunks(const Shipment& shipment, int64_t credit, Deadline deadline) {
  std::vector<Frame> queued;  // frames with no payload share one system call
  const auto flush = [&](std::span<const std::byte> bytes) {
    socket_.send(std::as_bytes(std::span(queued)), bytes, deadline);
    queued.clear();
  };
  const Snapshot& snapshot = *shipment.snapshot;
  const SnapshotReader::Reading reading(reader_);
  for (const Chunk& whole : shipment.chunks) {
    for (int64_t done = 0; done < whole.size;) {
      // Chunks are split at multiples of the largest size, so that they start on whole digest
      // blocks.
      const int64_t to_boundary = largest_chunk_ - (whole.offset + done) % largest_chunk_;
      const Chunk chunk = whole.part(done, std::min(whole.size - done, to_boundary));
      while (credit < chunk.size) {
        flush({});
        credit += read_frame(socket_, shipment.sequence, {Frame::kCredit}, deadline).chunk.size;
      }
      const gpu::Event* captured = snapshot.event_for(chunk.end());
      if (captured != nullptr && !captured->is_complete()) {
        flush({});
        gpu::poll([&] { return !connected() || captured->is_complete(); }, deadline);
        if (!connected()) throw Error("the connection was closed");
      }
      queued.push_back(make_frame(Frame::kChunk, shipment.sequence, chunk));
      if (!is_mapped_) reader_.read(snapshot, chunk, deadline, flush);
      credit -= chunk.size;
      done += chunk.size;
    }
  }
  queued.push_back(make_frame(Frame::kEnd, shipment.sequence));
  flush({});
}

void FramedReceiver::receive(uint64_t sequence, ChunkSink& sink, Deadline deadline) {
  std::once_flag failed;
  std::exception_ptr failure;
  {
    std::vector<std::jthread> threads;
    threads.reserve(sockets().size());
    for (Socket& socket : sockets()) {
      threads.emplace_back([&] {
        try {
          receive_from(socket, sequence, sink, deadline);
        } catch (...) {
          std::call_once(failed, [&] { failure = std::current_exception(); });
          abort();
        }
      });
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void FramedReceiver::receive_from(Socket& socket, uint64_t sequence, ChunkSink& sink,
                                  Deadline deadline) {
  read_frame(socket, sequence, {Frame::kBegin}, deadline);
  const std::shared_ptr<MappedSnapshot> mapped = receive_snapshot(socket, deadline);
  int64_t credit_to_grant = window_;
  while (true) {
    if (credit_to_grant >= window_ / 4) {
      socket.send_value(
          make_frame(Frame::kCredit, sequence, {.size = std::exchange(credit_to_grant, 0)}),
          deadline);
    }
    const Frame frame = read_frame(socket, sequence, {Frame::kChunk, Frame::kEnd}, deadline);
    if (frame.kind == Frame::kEnd) break;
    const Chunk& chunk = frame.chunk;
    if (frame.encoding == Frame::kDelta) {
      sink.take_delta(chunk, chunk.at, [&](std::span<std::byte> coded) {
        while (!coded.empty()) {
          coded = coded.subspan(socket.receive_ready(coded));
          if (!coded.empty() && !sink.work_ahead()) return socket.receive(coded, deadline);
        }
      });
      continue;
    }
    if (mapped && !chunk.lies_within(mapped->pages->size()))
      throw Error("a chunk lies outside its snapshot");
    receive_chunk(socket, mapped, chunk, sink, deadline);
    credit_to_grant += chunk.size;
  }
  sink.settle(deadline);
  socket.send_value(make_frame(Frame::kDone, sequence), deadline);
}

}  // namespace weightsync
