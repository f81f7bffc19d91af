// The sink for all of a publisher's stock engines, which share one gather of each version.
#pragma once

#include "trainer_side/gathered/sink.h"
#include "trainer_side/gathered/stock/checksums.h"
#include "trainer_side/gathered/stock/compatibility.h"
#include "trainer_side/gathered/stock/handoff_dir.h"
#include "trainer_side/gathered/stock/nccl_broadcast.h"

namespace weightsync::trainer_side::stock {

/// Used on rank 0. Each engine gets versions by a direct route, such as NCCL broadcasts, if
/// possible, and otherwise reloads them from a folder. A failure of one engine does not stop the
/// others.
///
/// An engine is paused while it takes buckets, and each bucket uses the whole of rank 0's
/// link. So each such engine has a pass of its own, during which the others serve.
class StockEngines final : public FullTensorSink {
 public:
  /// `transport` matters only if it is "nccl" or "folder". `checkpoints` may be empty.
  StockEngines(std::string transport, InFlight in_flight, const Path& checkpoints,
               TorchRoutes torch);

  void add(const EngineApi& http, const EngineIdentity& identity);
  bool empty() const { return engines_.empty(); }
  /// Returns the dtype that the engines compute in, if known. Throws if they differ.
  std::optional<DType> dtype() const;
  std::set<std::string> in_fp32() const;

  void check(const VersionSchema& schema, Device device) const override;
  void connect(const std::string& incarnation, Device device, Deadline deadline) override;
  std::vector<EngineReport> routes(const VersionSchema& schema, int64_t bytes) const override;
  std::vector<EngineReport> take(const Version& version, TensorStream& tensor_stream,
                                 Timeouts timeouts) override;
  bool drains() const override { return true; }
  bool wants_another_pass() override { return std::exchange(wants_another_pass_, false); }
  void release() override { wire_.reset(); }

 private:
  struct Route {
    bool is_folder() const { return name == "folder"; }

    std::string name;
    std::string why_not_direct;
  };
  struct StockEngine {
    std::string name() const { return server->http().address.url(); }
    /// An engine that a failure has left with a mixture gets one more pass.
    bool wants_pass() const { return version_id != tried_id && passes < (serves_nothing ? 2 : 1); }

    std::unique_ptr<Server> server;
    CompatibilityCheck compatibility;
    ChecksumCheck checksum_check;
    std::shared_ptr<BucketSender> sender;
    Route route;

    Path folder;  // the folder that it last loaded
    std::string version_id;
    EngineReport report;

    /// The outcome of its passes for the version `tried_id`.
    std::string tried_id;
    int passes = 0;
    bool serves_nothing = false;
    std::optional<Error> last_error;

    /// The state of the pass in progress.
    bool has_begun = false;
    Clock::time_point paused;
    std::exception_ptr failure;
  };
  /// If a direct route may work, calls `connect` with it. Otherwise chooses a folder, or throws if
  /// the engine cannot load that either.
  Route choose_route(const StockEngine& engine, Device device,
                     const std::function<void(const DirectRoute&)>& connect) const;
  void require_takes_folder(const Server& server, const std::string& why_not_direct) const;
  void find_route(StockEngine& engine, const TensorStream& tensor_stream, Deadline deadline) const;
  EngineReport route_to(const StockEngine& engine, int64_t bytes) const;
  /// Runs `step`, which may take `seconds` for as long as the engine answers other requests.
  void while_it_answers(const StockEngine& engine, double seconds,
                        const std::function<void(Deadline)>& step) const;
  void begin(StockEngine& engine, Deadline deadline) const;
  /// Reads the stream, sends each bucket, and writes a folder if any engine needs one. Returns
  /// that folder.
  Path transfer(const std::vector<StockEngine*>& engines, TensorStream& tensor_stream,
                Deadline deadline);
  void end(StockEngine& engine, const Version& version, const Path& folder,
           Deadline deadline) const;
  static Error recover(StockEngine& engine, Deadline deadline);
  /// Returns the engines of the next pass: those that take a folder, and one that does not.
  std::vector<StockEngine*> begin_pass(const Version& version, const TensorStream& tensor_stream,
                                       Deadline deadline);
  std::vector<NamedTensor> named(const TensorStream& tensor_stream, size_t first,
                                 const std::vector<TensorView>& views) const;

  std::string transport_;
  InFlight in_flight_;
  std::vector<StockEngine> engines_;
  HandoffDir handoff_dir_;
  TorchRoutes torch_;
  std::shared_ptr<Memory> wire_;
  Samples samples_;
  int64_t bytes_ = 0;
  bool wants_another_pass_ = false;
  /// Both are for the update in progress.
  Timeouts timeouts_;
  const std::shared_ptr<LastProgress> progress_ = std::make_shared<LastProgress>();
};

}  // namespace weightsync::trainer_side::stock
