// The mixed transports. A rank and a worker that share a host use the near transport, and all other
// pairs use the far one. The worker copies from both into its staging memory.
#include "sync/base/in_parallel.h"
#include "sync/transport/transport.h"

namespace weightsync {
namespace {

constexpr char kAddressSeparator = ' ';

class MixedReceiver final : public TransportReceiver {
 public:
  MixedReceiver(const Transport& near, const Transport& far, const Endpoint& engine) {
    const int near_senders = engine.near_senders.value_or(0);
    add(near, engine, near_senders);
    address_ += kAddressSeparator;
    add(far, engine, engine.senders - near_senders);
  }

  std::string address() const override { return address_; }
  Json description() const override { return parts_.back().receiver->description(); }
  void accept(int /*senders*/, Deadline deadline) override {
    for (const Part& part : parts_) part.receiver->accept(part.senders, deadline);
  }
  void join(Deadline deadline) override {
    for (const Part& part : parts_) part.receiver->join(deadline);
  }

  void receive(uint64_t sequence, ChunkSink& sink, Deadline deadline) override {
    all_or_abort(
        parts_.size(), [&](size_t i) { parts_[i].receiver->receive(sequence, sink, deadline); },
        [&] { abort(); });
  }

  void release() override {
    for (const Part& part : parts_) part.receiver->release();
  }
  bool connected() const override {
    return std::ranges::all_of(parts_, [](const Part& part) { return part.receiver->connected(); });
  }
  void abort() override {
    for (const Part& part : parts_) part.receiver->abort();
  }
  bool has_received() override {
    return std::ranges::count_if(
               parts_, [](const Part& part) { return part.receiver->has_received(); }) > 0;
  }

 private:
  struct Part {
    std::unique_ptr<TransportReceiver> receiver;
    int senders = 0;
  };

  void add(const Transport& transport, const Endpoint& engine, int senders) {
    if (senders == 0) return;
    parts_.push_back({transport.listen(engine), senders});
    address_ += parts_.back().receiver->address();
  }

  std::vector<Part> parts_;
  std::string address_;  // the near address and the far address, either of which may be empty
};

template <Transport (*kNear)(), Transport (*kFar)()>
Transport mixed(std::string_view name, Placement placement) {
  return {.name = name,
          .placement = placement,
          .maps_snapshot = false,
          .crosses_hosts = true,
          .sends_by_kernel = kFar().sends_by_kernel,
          .listen = [](const Endpoint& engine) -> std::unique_ptr<TransportReceiver> {
            return std::make_unique<MixedReceiver>(kNear(), kFar(), engine);
          },
          .dial =
              [](const Endpoint& rank, const std::string& address, Deadline deadline) {
                const size_t split = address.find(kAddressSeparator);
                return rank.is_near ? kNear().dial(rank, address.substr(0, split), deadline)
                                    : kFar().dial(rank, address.substr(split + 1), deadline);
              },
          .describe = kFar().describe,
          .plan = kFar().plan,
          .has_rdma_card = kFar().has_rdma_card,
          .near = kNear().name,
          .far = kFar().name};
}

}  // namespace

std::vector<Transport> mixed_transports() {
  return {mixed<cuda_ipc_transport, rdma_transport>("cuda_ipc+rdma", Placement::kGpu),
          mixed<shm_transport, rdma_transport>("shm+rdma", Placement::kMappable),
          mixed<cuda_ipc_transport, nccl_transport>("cuda_ipc+nccl", Placement::kGpu),
          mixed<cuda_ipc_transport, tcp_transport>("cuda_ipc+tcp", Placement::kGpu),
          mixed<shm_transport, tcp_transport>("shm+tcp", Placement::kMappable)};
}

}  // namespace weightsync
