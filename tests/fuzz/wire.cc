// Fuzzes the frames that follow `begin`, over tcp or shm, with staging that copies, adopts or
// edits.
#include "server_side/staging/host_edits.h"
#include "server_side/staging/staging.h"
#include "sync/transport/frame.h"
#include "sync/transport/mapped_snapshots.h"
#include "tests/fuzz/fuzz.h"

namespace weightsync {

void fuzz(std::string_view input) {
  using namespace server_side;
  if (input.empty()) return;
  const bool maps_snapshot = (input.front() & 1) != 0;
  const bool adopts = maps_snapshot && (input.front() & 2) != 0;
  const bool edits = !adopts && (input.front() & 4) != 0;
  const Manifest slots{{{"a"}, {4, 8}, DType::kBF16}, {{"b"}, {3}, DType::kF32}, {{"c"}, {0}}};
  std::vector<RegionMap> cuts;
  Staging::Targets to;
  std::vector<std::vector<std::byte>> memory;  // apart, so that the sanitizer sees an overrun
  for (const TensorInfo& info : slots) {
    cuts.emplace_back(info.shape, whole_of(info.shape));
    std::byte* data = memory.emplace_back(info.bytes()).data();
    if (!adopts) to.views.push_back(TensorView::contiguous(data, info.dtype, info.shape));
  }

  // Over a local socket, as TCP would run out of ports.
  const Deadline soon = after(5);
  const auto data_receiver = (maps_snapshot ? shm_transport() : tcp_transport())
                                 .listen({.key = "key", .fixed_port = Listener::local()});
  Socket socket = Socket::dial_local(data_receiver->address(), "key", soon);
  data_receiver->accept(1, soon);
  socket.send_value(make_frame(Frame::kBegin, 0), soon);
  if (maps_snapshot) {
    const auto snapshot = std::make_shared<Snapshot>(Snapshot{.file = create_memory_file(4096)});
    snapshot->memory = Mapping::shared(snapshot->file);
    send_snapshot(socket, {.snapshot = snapshot}, soon);
  }
  socket.send(std::as_bytes(std::span(input.substr(1))), {}, soon);
  to.base = to.views;
  const auto make = [&](std::deque<Edit> all) {
    return std::make_shared<HostEdits>(slots, cuts, std::move(all));
  };
  const auto staging = edits ? stage_as_edits(slots, {0, 1, 2}, to.base, make)
                             : stage_on_host(slots, cuts, {0, 1, 2}, to);
  data_receiver->receive(0, *staging, Clock::now());
  const Staged staged = staging->verify(Digests(3));
  if (edits) staged.edits->apply(to.base);
}

}  // namespace weightsync
