#include "sync/transport/framed.h"

#include <cstring>
#include <map>

#include "sync/base/in_parallel.h"
#include "sync/transport/mapped_snapshots.h"

namespace weightsync {

void FramedSender::start(Shipment shipment, Deadline deadline) {
  shipment_ = std::move(shipment);
  socket_.send_value(make_frame(Frame::kBegin, shipment_.sequence), deadline);
  send_descriptor(shipment_, deadline);
}

void FramedSender::send_descriptor(const Shipment& shipment, Deadline deadline) {
  if (!readers_) send_snapshot(socket_, shipment, deadline);
}

void FramedSender::finish(Deadline deadline) {
  Shipment shipment = std::exchange(shipment_, {});
  seconds_taken_ = 0;
  try {
    const Frame first =
        read_frame(socket_, shipment.sequence, {Frame::kCredit, Frame::kDone}, deadline);
    was_declined_ = first.kind == Frame::kDone;
    if (!was_declined_) send(shipment, first.chunk.size, deadline);
  } catch (...) {
    abort();  // so that the engine does not wait for the rest
    end_shipment(shipment, true);
    throw;
  }
  end_shipment(shipment, false);
}

void FramedSender::send(Shipment& shipment, int64_t credit, Deadline deadline) {
  const Clock::time_point start = Clock::now();
  FrameWriter frames(socket_, shipment.sequence, deadline);
  const std::function<void()> before_waiting = [&] {
    frames.add(make_frame(Frame::kWaiting, shipment.sequence));
    frames.flush();
  };
  // The workers of a chain announce their buffers before any chunk has come, and so all at once.
  if (shipment.more ? shipment.snapshot != nullptr : !shipment.chunks.empty())
    announce(shipment, frames);
  do {
    send_coded_chunks(shipment, frames);
    if (!shipment.chunks.empty()) send_chunks(shipment, credit, frames, deadline);
    shipment.coded_chunks.clear();
    shipment.chunks.clear();
  } while (shipment.more && shipment.more(shipment, before_waiting));
  frames.add(make_frame(Frame::kEnd, shipment.sequence));
  frames.flush();
  while (read_frame(socket_, shipment.sequence, {Frame::kCredit, Frame::kDone}, deadline).kind !=
         Frame::kDone) {
  }
  seconds_taken_ = seconds_since(start);
}

// These need no credit, because the engine takes each as soon as it has read it.
void FramedSender::send_coded_chunks(const Shipment& shipment, FrameWriter& frames) {
  for (const CodedChunk& delta : shipment.coded_chunks) {
    const std::span<const std::byte> coded = delta.bytes();
    Frame frame = make_frame(Frame::kChunk, shipment.sequence,
                             {delta.slot, delta.offset, delta.size, std::ssize(coded)});
    frame.encoding = delta.has_values() ? Frame::kValues : Frame::kDelta;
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

void FramedSender::send_chunks(const Shipment& shipment, int64_t& credit, FrameWriter& frames,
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
}

void copy_to_sink(const Chunk& chunk, const Memory& from, ChunkSink& sink) {
  std::byte* to = sink.reserve(chunk);
  const std::byte* first = from.data() + chunk.at;
  chunk.gaps.for_each_run(chunk.offset, chunk.size, [&](int64_t done, int64_t at, int64_t size) {
    std::memcpy(to + done, first + at, size);
  });
  sink.mark_written(chunk);
}

void read_to_sink(FrameReader& frames, const Chunk& chunk, ChunkSink& sink) {
  frames.read({sink.reserve(chunk), static_cast<size_t>(chunk.size)});
  sink.mark_written(chunk);
}

void FramedReceiver::decline(uint64_t sequence, Deadline deadline) {
  for (Socket& socket : sockets()) {
    read_frame(socket, sequence, {Frame::kBegin}, deadline);
    socket.send_value(make_frame(Frame::kDone, sequence), deadline);
  }
}

void FramedReceiver::receive(uint64_t sequence, ChunkSink& sink, Deadline deadline) {
  all_or_abort(
      std::min(sockets().size(), most_threads_),
      [&](size_t thread) { receive_on(thread, sequence, sink, deadline); }, [&] { abort(); });
}

// A sender that has credit may be busy with other workers for a while. So the thread commits to a
// sender only once that sender's chunks have begun, after which neither waits for anyone else.
void FramedReceiver::receive_on(size_t thread, uint64_t sequence, ChunkSink& sink,
                                Deadline deadline) {
  std::vector<Socket*> senders;
  for (size_t i = thread; i < sockets().size(); i += most_threads_)
    senders.push_back(&sockets()[i]);
  std::map<const Socket*, std::unique_ptr<ChunkReader>> begun;
  while (!senders.empty()) {
    Socket& socket = Socket::await_readable(senders, deadline);
    if (const auto found = begun.find(&socket); found != begun.end()) {
      receive_chunks(socket, *found->second, sequence, sink, deadline);
      std::erase(senders, &socket);
      continue;
    }
    read_frame(socket, sequence, {Frame::kBegin}, deadline);
    begun[&socket] = begin_shipment({socket, thread, sink, deadline});
    socket.send_value(make_frame(Frame::kCredit, sequence, {.size = window_}), deadline);
  }
}

void FramedReceiver::receive_chunks(Socket& socket, ChunkReader& reader, uint64_t sequence,
                                    ChunkSink& sink, Deadline deadline) {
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
    if (frame.kind == Frame::kWaiting) {
      reader.flush();
    } else if (frame.kind == Frame::kSource) {
      reader.take_source(frames, frame);
    } else if (frame.encoding == Frame::kDelta) {
      sink.take_delta(chunk, chunk.at, [&](std::span<std::byte> coded) {
        while (!coded.empty()) {
          coded = coded.subspan(frames.read_ready(coded));
          if (!coded.empty() && !sink.work_ahead()) return frames.read(coded);
        }
      });
    } else if (frame.encoding == Frame::kValues) {
      read_to_sink(frames, chunk, sink);
    } else {
      reader.take(frames, chunk);
      credit_to_grant += chunk.size;
    }
  }
  reader.flush();
  sink.settle(deadline);
  socket.send_value(make_frame(Frame::kDone, sequence), deadline);
}

}  // namespace weightsync
