// All of a publisher's stock engines, which share one gathering of each version.
#pragma once

#include "trainer_side/gathered/sink.h"
#include "trainer_side/gathered/stock/checksums.h"
#include "trainer_side/gathered/stock/compatibility.h"
#include "trainer_side/gathered/stock/handoff_dir.h"
#include "trainer_side/gathered/stock/nccl_broadcast.h"

namespace weightsync::trainer_side::stock {

class StockEngines final : public FullTensorSink {
 public:
  /// `transport` counts only if it is nccl or folder. `checkpoints` may be empty.
  StockEngines(std::string transport, InFlight in_flight, const Path& checkpoints);

  void add(const EngineApi& http, const EngineIdentity& identity);
  bool empty() const { return members_.empty(); }
  /// That they compute in. Refuses engines that differ.
  std::optional<DType> dtype() const;
  std::set<std::string> in_fp32() const;

  void check(const VersionSchema& schema, Device device) const override;
  void connect(const std::string& incarnation, Device device, Deadline deadline) override;
  std::vector<EngineReport> routes(const VersionSchema& schema, int64_t bytes) const override;
  std::vector<EngineReport> take(const Version& version, TensorStream& tensor_stream,
                                 Deadline deadline) override;
  bool wants_repair() const override { return wants_repair_; }
  void release() override { wire_.reset(); }

 private:
  struct Member {
    std::string name() const { return server->http().address.url(); }

    std::unique_ptr<Server> server;
    CompatibilityCheck fit;
    ChecksumCheck checksum_check;
    std::unique_ptr<NcclBroadcaster> broadcaster;
    std::string why_a_folder;  // empty unless it takes one

    Path folder;  // that it has loaded
    std::string version_id;
    EngineReport report;

    /// These three are of the round in progress.
    bool has_begun = false;
    Clock::time_point paused;
    std::exception_ptr failure;
  };
  /// Runs `connect` with the engine's alignment, if NCCL may work. Returns why it must take a
  /// folder, and throws if it cannot.
  std::string try_nccl(const Member& member, Device device,
                       const std::function<void(int64_t)>& connect) const;
  void find_route(Member& member, Device device, Deadline deadline) const;
  EngineReport route_to(const Member& member, int64_t bytes) const;
  void begin(Member& member, Deadline deadline) const;
  /// Returns the folder, if any of them takes one.
  Path hand_over(const std::vector<Member*>& members, TensorStream& tensor_stream,
                 Deadline deadline);
  void end(Member& member, const Version& version, const Path& folder, Deadline deadline) const;
  Error recover(Member& member, Deadline deadline);
  std::vector<NamedTensor> named(const TensorStream& tensor_stream, size_t first,
                                 const std::vector<TensorView>& views) const;

  std::string transport_;
  InFlight in_flight_;
  std::vector<Member> members_;
  HandoffDir handoff_dir_;
  std::shared_ptr<Memory> wire_;
  Samples samples_;
  int64_t bytes_ = 0;
  bool wants_repair_ = false;
};

}  // namespace weightsync::trainer_side::stock
