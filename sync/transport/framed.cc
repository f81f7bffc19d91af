#include "sync/transport/framed.h"

#include <map>
#include <mutex>

#include "sync/base/in_parallel.h"
#include "sync/transport/mapped_snapshots.h"

namespace weightsync {
namespace {

constexpr size_t kMostReceivingThreads = 16;

}  // namespace

void FramedSender::start(Shipment shipment, Deadline deadline) {
  shipment_ = std::move(shipment);
  socket_.send_value(make_frame(Frame::kBegin, shipment_.sequence), deadline);
  if (!readers_) send_snapshot(socket_, shipment_, deadline);
}

void FramedSender::finish(Deadline deadline) {
  const Shipment shipment = std::exchange(shipment_, {});
  try {
    const Frame first = read_frame(socket_, shipment.sequence, {Frame::kCredit}, deadline);
    const Clock::time_point start = Clock::now();
    FrameWriter frames(socket_, shipment.sequence, deadline);
    send_deltas(shipment, frames);
    send_chunks(shipment, first.chunk.size, frames, deadline);
    while (read_frame(socket_, shipment.sequence, {Frame::kCredit, Frame::kDone}, deadline).kind !=
           Frame::kDone) {
    }
    seconds_taken_ = seconds_since(start);
  } catch (...) {
    abort();  // so that the engine does not wait for the rest
    throw;
  }
}

// Deltas need no credit, because the engine only sets them aside for later.
void FramedSender::send_deltas(const Shipment& shipment, FrameWriter& frames) {
  for (const CodedChunk& delta : shipment.deltas) {
    const std::span<const std::byte> coded = delta.bytes();
    Frame frame = make_frame(Frame::kChunk, shipment.sequence,
                             {delta.slot, delta.offset, delta.size, std::ssize(coded)});
    frame.encoding = Frame::kDelta;
    frames.add(frame);
    frames.add(coded);
  }
}

void FramedSender::await_capture(const Snapshot& snapshot, int64_t end, Deadline deadline) const {
  if (!snapshot.written)
    gpu::poll([&] { return !connected() || snapshot.is_captured_up_to(end); }, deadline);
  while (snapshot.written && !snapshot.written->reaches(end, next_check(deadline)) && connected()) {
    check_interrupt();
    if (Clock::now() >= deadline) throw Error("timed out waiting for the capture");
  }
  if (!connected()) throw Error("the connection was closed");
}

void FramedSender::send_chunks(const Shipment& shipment, int64_t credit, FrameWriter& frames,
                               Deadline deadline) {
  const SnapshotReader::Take add_payload = [&](std::span<const std::byte> bytes) {
    frames.add(bytes);
  };
  const Snapshot& snapshot = *shipment.snapshot;
  const std::shared_ptr<SnapshotReader> reader = readers_ ? readers_->borrow() : nullptr;
  std::optional<SnapshotReader::Reading> reading;
  if (reader) reading.emplace(*reader);
  for (const Chunk& whole : shipment.chunks) {
    for (int64_t done = 0; done < whole.size;) {
      // Chunks are split at multiples of the largest size, so that they start on whole digest
      // blocks.
      const int64_t to_boundary = largest_chunk_ - (whole.offset + done) % largest_chunk_;
      const Chunk chunk = whole.part(done, std::min(whole.size - done, to_boundary));
      while (credit < chunk.size) {
        frames.flush();
        credit += read_frame(socket_, shipment.sequence, {Frame::kCredit}, deadline).chunk.size;
      }
      if (!snapshot.is_captured_up_to(chunk.end())) {
        frames.flush();
        await_capture(snapshot, chunk.end(), deadline);
      }
      frames.add(make_frame(Frame::kChunk, shipment.sequence, chunk));
      if (reader) reader->read(snapshot, chunk, deadline, add_payload);
      credit -= chunk.size;
      done += chunk.size;
    }
  }
  frames.add(make_frame(Frame::kEnd, shipment.sequence));
  frames.flush();
}

void FramedReceiver::receive(uint64_t sequence, ChunkSink& sink, Deadline deadline) {
  std::once_flag failed;
  std::exception_ptr failure;
  const size_t threads = std::min(sockets().size(), kMostReceivingThreads);
  in_parallel(threads, [&](size_t thread) {
    try {
      std::vector<Socket*> own;
      for (size_t i = thread; i < sockets().size(); i += threads) own.push_back(&sockets()[i]);
      receive_from(std::move(own), sequence, sink, deadline);
    } catch (const std::exception&) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
      abort();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

// A sender that has credit may be busy with other workers for a while. So the thread commits to a
// sender only once that sender's chunks have begun, after which neither waits for anyone else.
void FramedReceiver::receive_from(std::vector<Socket*> senders, uint64_t sequence, ChunkSink& sink,
                                  Deadline deadline) {
  std::map<const Socket*, std::shared_ptr<MappedSnapshot>> begun;
  while (!senders.empty()) {
    Socket& socket = Socket::await_readable(senders, deadline);
    if (const auto found = begun.find(&socket); found != begun.end()) {
      receive_chunks(socket, found->second, sequence, sink, deadline);
      std::erase(senders, &socket);
      continue;
    }
    read_frame(socket, sequence, {Frame::kBegin}, deadline);
    begun[&socket] = receive_snapshot(socket, deadline);
    socket.send_value(make_frame(Frame::kCredit, sequence, {.size = window_}), deadline);
  }
}

void FramedReceiver::receive_chunks(Socket& socket, const std::shared_ptr<MappedSnapshot>& mapped,
                                    uint64_t sequence, ChunkSink& sink, Deadline deadline) {
  FrameReader frames(socket, sequence, deadline);
  int64_t credit_to_grant = 0;
  while (true) {
    if (credit_to_grant >= window_ / 4) {
      socket.send_value(
          make_frame(Frame::kCredit, sequence, {.size = std::exchange(credit_to_grant, 0)}),
          deadline);
    }
    const Frame frame = frames.next();
    note_received();
    if (frame.kind == Frame::kEnd) break;
    const Chunk& chunk = frame.chunk;
    if (frame.encoding == Frame::kDelta) {
      sink.take_delta(chunk, chunk.at, [&](std::span<std::byte> coded) {
        while (!coded.empty()) {
          coded = coded.subspan(frames.read_ready(coded));
          if (!coded.empty() && !sink.work_ahead()) return frames.read(coded);
        }
      });
      continue;
    }
    if (mapped && !chunk.lies_within(mapped->pages->size()))
      throw Error("a chunk lies outside its snapshot");
    receive_chunk(frames, mapped, chunk, sink);
    credit_to_grant += chunk.size;
  }
  sink.settle(deadline);
  socket.send_value(make_frame(Frame::kDone, sequence), deadline);
}

}  // namespace weightsync
