#include "sync/transport/stream.h"

#include <bit>
#include <mutex>
#include <thread>

#include "sync/error.h"

namespace weightsync {
namespace {

static_assert(std::endian::native == std::endian::little,
              "frames, digests and files are little-endian");

// How many bytes a sender may be ahead of what the engine has taken.
constexpr int64_t kWindow = 32 << 20;

struct Frame {
  enum Kind : uint16_t { kBegin = 1, kChunk, kEnd, kCredit, kDone };
  static constexpr uint32_t kMagic = 0x31465357;  // "WSF1"
  static constexpr uint16_t kRaw = 0;

  uint32_t magic = kMagic;
  uint16_t kind = 0;
  uint16_t encoding = kRaw;
  uint64_t sequence = 0;
  Chunk chunk;  // of a credit, only the size
};
static_assert(sizeof(Frame) == 48);

Frame make_frame(Frame::Kind kind, uint64_t sequence, const Chunk& chunk = {}) {
  return {.kind = kind, .sequence = sequence, .chunk = chunk};
}

Frame read_frame(Socket& socket, uint64_t sequence, std::initializer_list<uint16_t> expected,
                 Deadline deadline) {
  const auto frame = socket.receive_value<Frame>(deadline);
  if (frame.magic != Frame::kMagic || frame.encoding != Frame::kRaw ||
      std::ranges::find(expected, frame.kind) == expected.end()) {
    throw Error("a frame was damaged or out of order");
  }
  if (frame.sequence != sequence)
    throw Error(cat("a frame of update ", frame.sequence, " arrived during update ", sequence));
  return frame;
}

}  // namespace

void StreamSender::start(Shipment shipment, Deadline deadline) {
  socket_.send_value(make_frame(Frame::kBegin, shipment.sequence), deadline);
  introduce(socket_, shipment, deadline);
  shipment_ = std::move(shipment);
}

void StreamSender::finish(Deadline deadline) {
  const Shipment shipment = std::exchange(shipment_, {});
  try {
    send_chunks(shipment, deadline);
    while (read_frame(socket_, shipment.sequence, {Frame::kCredit, Frame::kDone}, deadline).kind !=
           Frame::kDone) {
    }
  } catch (...) {
    abort();  // so that the engine does not wait for the rest
    throw;
  }
}

void StreamSender::send_chunks(const Shipment& shipment, Deadline deadline) {
  std::vector<Frame> queued;  // frames with no payload share one system call
  const auto flush = [&](std::span<const std::byte> bytes) {
    socket_.send(std::as_bytes(std::span(queued)), bytes, deadline);
    queued.clear();
  };
  int64_t credit = 0;
  for (const Chunk& whole : shipment.chunks) {
    for (int64_t done = 0; done < whole.size;) {
      // Cuts fall on multiples of the largest size, so that chunks start on whole digest blocks.
      const int64_t offset = whole.offset + done;
      const Chunk chunk{whole.slot, offset,
                        std::min(whole.size - done, largest_chunk_ - offset % largest_chunk_),
                        whole.at + done};
      while (credit < chunk.size) {
        flush({});
        credit += read_frame(socket_, shipment.sequence, {Frame::kCredit}, deadline).chunk.size;
      }
      queued.push_back(make_frame(Frame::kChunk, shipment.sequence, chunk));
      if (const auto bytes = payload(*shipment.snapshot, chunk); !bytes.empty()) flush(bytes);
      credit -= chunk.size;
      done += chunk.size;
    }
  }
  queued.push_back(make_frame(Frame::kEnd, shipment.sequence));
  flush({});
}

void StreamInlet::accept(int senders, Deadline deadline) {
  if (!listener_) throw Error("the senders are already connected");
  while (std::ssize(sockets_) < senders) sockets_.push_back(listener_->accept(key_, deadline));
  listener_.reset();
}

void StreamInlet::receive(uint64_t sequence, Sink& sink, Deadline deadline) {
  std::once_flag failed;
  std::exception_ptr failure;
  {
    std::vector<std::jthread> threads;
    threads.reserve(sockets_.size());
    for (Socket& socket : sockets_) {
      threads.emplace_back([&] {
        try {
          drain(socket, sequence, sink, deadline);
        } catch (...) {
          std::call_once(failed, [&] { failure = std::current_exception(); });
          abort();
        }
      });
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void StreamInlet::drain(Socket& socket, uint64_t sequence, Sink& sink, Deadline deadline) {
  read_frame(socket, sequence, {Frame::kBegin}, deadline);
  const std::shared_ptr<Loan> loan = read_introduction(socket, deadline);
  int64_t owed = kWindow;
  while (true) {
    if (owed >= kWindow / 4) {
      socket.send_value(make_frame(Frame::kCredit, sequence, {.size = std::exchange(owed, 0)}),
                        deadline);
    }
    const Frame frame = read_frame(socket, sequence, {Frame::kChunk, Frame::kEnd}, deadline);
    if (frame.kind == Frame::kEnd) break;
    take(socket, loan, frame.chunk, sink, deadline);
    owed += frame.chunk.size;
  }
  socket.send_value(make_frame(Frame::kDone, sequence), deadline);
}

bool StreamInlet::connected() const {
  return !sockets_.empty() && std::ranges::all_of(sockets_, &Socket::connected);
}

void StreamInlet::abort() {
  for (Socket& socket : sockets_) socket.shut_down();
}

}  // namespace weightsync
