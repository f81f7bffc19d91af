// The sender's part in fan-out: it links the engines into chains, and tells each its route.
// server_side/fan_out/peer_links.h describes the engines' part.
#pragma once

#include "sync/delivery/chains.h"
#include "sync/delivery/link.h"
#include "weightsync/report.h"

namespace weightsync {

/// Engines that serve a version already, and can send it to those that catch up.
struct ServingPeers {
  Version version;
  std::vector<EngineHandle> engines;
};

/// The routes of one version. Every rank has its own, and all are equal.
class FanOut {
 public:
  FanOut() = default;
  /// Collective. Links the neighbours in each chain that are not linked yet. An engine that its
  /// peer cannot reach begins a chain of its own. If there are `serving` peers, one of them sends
  /// the version to the first engine of each chain.
  FanOut(Group& group, const std::vector<EngineLink*>& links, const FanOutPolicy& policy,
         const ServingPeers& serving, double timeout);

  PeerRoute route_of(const EngineLink& link) const;
  /// What an engine's workers have done with this rank's offer.
  struct OfferAnswers {
    int64_t declined_bytes = 0;
    int64_t workers_from_sender = 0;
  };
  /// Collective. Call it after each pass in which the engines stage.
  void record_answers(Group& group,
                      const std::function<OfferAnswers(const EngineLink&)>& answers_of);
  /// Call it before a further pass, with the tensors that engines have asked for again. An engine
  /// stays in its chain only if its upstream peer has asked for the same.
  void narrow_to(const std::map<const EngineLink*, Json>& resends);
  /// Says in the report where the version has come from. Before `record_answers`, it is a
  /// forecast.
  void add_to_report(const EngineLink& link, EngineReport& report) const;

 private:
  /// Where one engine gets the version from, and what its report will say of that.
  struct EngineRoute {
    EngineLink* link = nullptr;
    PeerRoute route;
    std::string source;  // the name of the upstream peer
    std::string note;
    std::optional<int64_t> declined_bytes;  // over all ranks and passes
  };
  const EngineRoute* find(const EngineLink& link) const;

  std::vector<EngineRoute> engines_;
};

/// Lets each engine that has just connected take deltas, if it serves the same version as a replica
/// that does. It can then join that replica's chain, and needs no full version from the sender.
void share_delta_bases(const std::vector<EngineLink*>& links, const FanOutPolicy& policy);

}  // namespace weightsync
