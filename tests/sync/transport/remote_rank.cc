#include "tests/sync/transport/remote_rank.h"

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>

#include "sync/delivery/senders.h"
#include "sync/net/socket_json.h"
#include "tests/support/gpus.h"

namespace weightsync {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Gaps, run, gap)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Chunk, slot, offset, size, at, gaps)

namespace {

constexpr std::string_view kFlag = "--remote-rank";

class Rank {
 public:
  Json answer(const Json& request) {
    const std::string call = request["call"];
    if (request.contains("transport")) {
      transport_ = transports_named(request["transport"].get<std::string>()).front();
      device_ = request["gpu"] < 0 ? Device() : Device{Device::kCuda, request["gpu"]};
    }
    if (call == "describe") {
      if (transport_.describe != nullptr)
        return transport_.describe({.device = device_, .is_named = true});
    } else if (call == "dial") {
      dial(request);
    } else if (call == "gpu_bytes") {
      const auto [free, total] = gpu::driver::memory_info(device_.index);
      return total - free;
    } else if (call == "join") {
      senders_.join(after(60));
    } else if (call == "start") {
      if (!snapshot_) snapshot_ = make_snapshot(transport_, device_, request["size"]);
      const Memory& memory = *snapshot_->memory;
      gpus::put(memory.device(), memory.data(), pattern(request["sequence"], memory.size()));
      senders_.start(
          std::vector(workers_, Shipment{request["sequence"], snapshot_, request["chunks"]}),
          after(10));
    } else if (call == "finish") {
      senders_.finish(after(request["seconds"]));
      return snapshot_.use_count() - 1;
    } else {
      *this = {};
    }
    return nullptr;
  }

 private:
  void dial(const Json& request) {
    Endpoint end{.host = "127.0.0.1",
                 .key = request["key"],
                 .device = device_,
                 .rank = request["rank"],
                 .is_sparse = request["sparse"],
                 .shared = std::make_shared<EngineSenderState>(request["plan"])};
    senders_ = {};
    workers_ = request["addresses"].size();
    for (; end.worker < workers_; ++end.worker)
      senders_.add(transport_.dial(end, request["addresses"][end.worker], after(30)));
    senders_.share_threads(transport_, 0, 1);
  }

  Transport transport_{};
  Device device_;
  WorkerSenders senders_;
  size_t workers_ = 0;
  std::shared_ptr<Snapshot> snapshot_;
};

}  // namespace

std::shared_ptr<Snapshot> make_snapshot(const Transport& transport, Device device, int64_t size) {
  auto snapshot = std::make_shared<Snapshot>(Snapshot{.id = static_cast<uint64_t>(size)});
  if (device.is_gpu() && transport.placement != Placement::kSharedHost) {
    snapshot->memory = gpu::allocate(device.index, size, &snapshot->file);
  } else {
    snapshot->file = create_memory_file(size);
    snapshot->memory = Mapping::shared(snapshot->file);
  }
  return snapshot;
}

std::vector<std::byte> pattern(uint64_t seed, int64_t size) {
  std::vector<std::byte> bytes(size + 8);
  for (int64_t at = 0; at < size; at += 8) {
    const uint64_t word = split_mix((seed << 40) + at);
    std::memcpy(&bytes[at], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

RemoteRank::RemoteRank(int rank, std::vector<std::string> settings) {
  // With too few GPUs, the ranks pose as separate hosts. If a variable is set twice, the first
  // value counts.
  if (gpus::count() < 3) settings.push_back(cat("NCCL_HOSTID=rank", rank));
  for (char** setting = environ; *setting != nullptr; ++setting) settings.emplace_back(*setting);
  const auto listener = Listener::local();
  KeyedAcceptor acceptor(listener, listener->address());
  std::vector<std::string> arguments{"/proc/self/exe", std::string(kFlag), listener->address()};
  const auto pointers = [](std::vector<std::string>& texts) {
    std::vector<char*> list(texts.size() + 1);
    std::ranges::transform(texts, list.begin(), [](std::string& text) { return text.data(); });
    return list;
  };
  if (posix_spawn(&pid_, "/proc/self/exe", nullptr, nullptr, pointers(arguments).data(),
                  pointers(settings).data()) != 0) {
    throw Error("cannot start a rank");
  }
  socket_ = acceptor.accept(after(60));
}

RemoteRank::~RemoteRank() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

Json RemoteRank::call(const Json& request) {
  send_json(*socket_, request, after(60));
  Json reply = receive_json(*socket_, "a reply", after(120));
  if (is_error(reply)) throw error_in(reply);
  return reply;
}

Json RemoteRank::describe(const Transport& transport, Device device) {
  return call({{"call", "describe"},
               {"transport", transport.name},
               {"gpu", device.is_gpu() ? device.index : -1}});
}

void RemoteRank::dial(const Transport& transport, const Endpoint& end,
                      const std::vector<std::string>& addresses) {
  call({{"call", "dial"},
        {"transport", transport.name},
        {"key", end.key},
        {"gpu", end.device.is_gpu() ? end.device.index : -1},
        {"rank", end.rank},
        {"sparse", end.is_sparse},
        {"plan", end.shared->plan()},
        {"addresses", addresses}});
}

int64_t RemoteRank::gpu_bytes() {
  return call({{"call", "gpu_bytes"}});
}

void RemoteRank::join() {
  call({{"call", "join"}});
}

void RemoteRank::start(uint64_t sequence, int64_t size, const std::vector<Chunk>& chunks) {
  call({{"call", "start"}, {"sequence", sequence}, {"size", size}, {"chunks", chunks}});
}

int RemoteRank::finish(double seconds) {
  return call({{"call", "finish"}, {"seconds", seconds}});
}

void RemoteRank::hang_up() {
  call({{"call", "hang up"}});
}

bool RemoteRank::serve(std::span<char*> arguments) {
  if (arguments.size() != 3 || arguments[1] != kFlag) return false;
  Socket socket = Socket::dial_local(arguments[2], arguments[2], after(60));
  Rank rank;
  while (socket.connected()) {
    Json reply;
    try {
      reply = rank.answer(receive_json(socket, "a request", after(3600)));
    } catch (const Error& error) {
      reply = error_json(error);
    }
    if (socket.connected()) send_json(socket, reply, after(60));
  }
  return true;
}

}  // namespace weightsync
