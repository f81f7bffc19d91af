// A sender's end of the rdma transport. rdma.h describes the steps.
#include <map>

#include "sync/gpu/memory.h"
#include "sync/transport/framed.h"
#include "sync/transport/rdma/rdma.h"

namespace weightsync {
namespace {

constexpr int64_t kLargestRdmaChunk = 512 << 10;
// More than the usual limits on locked memory allow, so that those are found before any version.
constexpr int64_t kHostProbeBytes = 96 << 20;

// Lets workers read one piece of memory for as long as this object lives.
class ExposedMemory {
 public:
  explicit ExposedMemory(const std::shared_ptr<Memory>& memory) try {
    agent_.register_memory(memory);
    source_ = {nixl::MemoryRegion::of(*memory), agent_.metadata()};
  } catch (const Error& error) {
    throw DeviceFailure(error.what());
  }

  void announce(uint64_t sequence, FrameWriter& frames) const {
    frames.add(make_frame(Frame::kSource, sequence, {.size = std::ssize(source_.metadata)}));
    frames.add(std::as_bytes(std::span(&source_.region, 1)));
    frames.add(std::as_bytes(std::span(source_.metadata)));
  }

 private:
  nixl::Agent agent_{nixl::Agent::kSource};
  RdmaSource source_;
};

// The senders that are connecting at one time share a probe, as an agent takes long to start.
std::shared_ptr<const ExposedMemory> probe_on(Device device) {
  static std::mutex mutex;
  static auto& probes = *new std::map<std::string, std::weak_ptr<const ExposedMemory>>;
  const std::lock_guard lock(mutex);
  std::weak_ptr<const ExposedMemory>& known = probes[device.name()];
  if (auto probe = known.lock()) return probe;
  auto probe = std::make_shared<const ExposedMemory>(
      device.is_gpu() ? gpu::allocate(device.index, kRdmaProbeBytes)
                      : Mapping::anonymous(kHostProbeBytes));
  known = probe;
  return probe;
}

class RdmaSender final : public FramedSender {
 public:
  RdmaSender(Socket socket, std::shared_ptr<const ExposedMemory> probe)
      : FramedSender(std::move(socket), kLargestRdmaChunk), probe_(std::move(probe)) {}

 protected:
  void send_descriptor(const Shipment& /*shipment*/, Deadline /*deadline*/) override {
    probe_.reset();  // the worker has read it by now
  }

  void announce(const Shipment& shipment, FrameWriter& frames) override {
    Snapshot::Registration& registration = *shipment.snapshot->registration;
    std::unique_lock lock(registration.mutex);
    if (!registration.state)
      registration.state = std::make_shared<ExposedMemory>(shipment.snapshot->memory);
    exposed_ = std::static_pointer_cast<ExposedMemory>(registration.state);
    lock.unlock();
    exposed_->announce(shipment.sequence, frames);
  }

  // After a failure, the worker may still be reading. So the snapshot's agent is destroyed as soon
  // as the other senders are done with it, which is before their leases end. A staging buffer
  // stays registered, because the time that registering takes may be why the peer has given up.
  void end_shipment(const Shipment& shipment, bool has_failed) override {
    const std::shared_ptr<ExposedMemory> exposed = std::move(exposed_);
    if (!exposed || !has_failed || shipment.more) return;
    Snapshot::Registration& registration = *shipment.snapshot->registration;
    const std::lock_guard lock(registration.mutex);
    if (registration.state == exposed) registration.state.reset();
  }

 private:
  std::shared_ptr<const ExposedMemory> probe_;
  std::shared_ptr<ExposedMemory> exposed_;  // during a shipment
};

}  // namespace

std::unique_ptr<Sender> dial_rdma(const Endpoint& rank, const std::string& address,
                                  Deadline deadline) {
  std::shared_ptr<const ExposedMemory> probe = probe_on(rank.device);
  Socket socket = rank.dial_tcp(address, deadline);
  FrameWriter frames(socket, 0, deadline);
  probe->announce(0, frames);
  frames.flush();
  return std::make_unique<RdmaSender>(std::move(socket), std::move(probe));
}

}  // namespace weightsync
