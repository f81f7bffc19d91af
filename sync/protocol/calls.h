// The calls that an engine answers, each with the types of its request and its answer.
// docs/protocol.md describes them. An answer of the type Json is one that operators read too.
#pragma once

#include "sync/protocol/control.h"
#include "sync/protocol/messages.h"

namespace weightsync {

template <typename Request, typename Answer>
struct Call {
  const char* name;
  bool only_reads = false;  // if so, the call has no body
};

namespace calls {

constexpr Call<Empty, Json> kStatus{"", true};
constexpr Call<Empty, SlotsAnswer> kSlots{"slots", true};
constexpr Call<WatchRequest, Json> kWatch{"watch"};
constexpr Call<Empty, Json> kVerify{"verify"};
constexpr Call<ProbeRequest, Json> kProbe{"probe"};

constexpr Call<OpenRequest, OpenAnswer> kOpen{"open"};
constexpr Call<SessionId, Empty> kAttach{"attach"};
/// These three link two engines for fan-out. The second goes to the upstream engine.
constexpr Call<SessionId, OpenAnswer> kOpenPeer{"open_peer"};
constexpr Call<DialPeerRequest, Empty> kDialPeer{"dial_peer"};
constexpr Call<SessionId, Empty> kAttachPeer{"attach_peer"};
constexpr Call<StagingForecastRequest, std::vector<WorkerStaging>> kStaging{"staging"};
constexpr Call<UpdateRequest, Empty> kReceive{"receive"};
/// Answers with the tensors that a delta or a peer has left wrong, which the sender must send in
/// full.
constexpr Call<StageRequest, std::vector<size_t>> kStage{"stage"};
constexpr Call<UpdateRequest, CommitAnswer> kCommit{"commit"};
/// Answers whether the engine has made progress since the last such call.
constexpr Call<RenewRequest, bool> kRenew{"renew"};
constexpr Call<UpdateRequest, Empty> kAbort{"abort"};
constexpr Call<Empty, Empty> kRelease{"release"};
constexpr Call<Credentials, Empty> kLeave{"leave"};

constexpr Call<RollbackRequest, Empty> kRestage{"restage"};
constexpr Call<RollbackRequest, Empty> kHold{"hold"};
constexpr Call<RollbackRequest, Json> kRollback{"rollback"};
constexpr Call<RollbackRequest, Empty> kAbortRollback{"abort_rollback"};

constexpr Call<Empty, PeerDownload> kOfferDownload{"offer_download"};
constexpr Call<PeerDownload, DownloadedVersion> kDownload{"download"};

}  // namespace calls

/// Every body is a JSON object. A message that is not an object travels in the field "value".
template <typename Message>
Json body_of(const Message& message) {
  Json json = message;
  if (json.is_null()) return Json::object();
  return json.is_object() ? std::move(json) : Json{{"value", std::move(json)}};
}

template <typename Message>
Message message_in(const Json& body) {
  if constexpr (std::is_same_v<Message, Empty>) {
    return {};
  } else if constexpr (requires(Message message) { message.has_value(); }) {
    return body.value("value", Json()).get<Message>();
  } else {
    return (body.contains("value") ? body["value"] : body).get<Message>();
  }
}

/// Makes a call, and tells the callee how much time it has.
template <typename Request, typename Answer>
Answer ask(const Control& control, Call<Request, Answer> call,
           const std::type_identity_t<Request>& request, Deadline deadline) {
  Json body;
  if (!call.only_reads) {
    body = body_of(request);
    body.update({{"protocol", kProtocolVersion}, {"timeout", callee_timeout(deadline)}});
  }
  const Json answer = control(call.name, body, deadline);
  try {
    return message_in<Answer>(answer);
  } catch (const Json::exception& error) {
    throw Error(Error::kEngine, cat("its answer to ", call.name, " is malformed: ", error.what()));
  }
}

/// Makes the `slots` call, and retries until the deadline while the engine is still starting.
SlotsAnswer await_slots(const Control& control, Deadline deadline);

}  // namespace weightsync
