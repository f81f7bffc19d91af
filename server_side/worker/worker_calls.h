// The calls that the coordinator makes to the workers. Worker 0 gets the structs themselves, and
// the other workers get them as JSON.
#pragma once

#include "server_side/worker/worker.h"

namespace weightsync::server_side {

template <typename Request, typename Answer>
struct WorkerCall : Call<Request, Answer> {
  using Method = Answer (Worker::*)(const Request&, Deadline);

  constexpr WorkerCall(const char* name, Method method)
      : Call<Request, Answer>{name}, method(method) {}

  Method method;
};

template <typename Request, typename Answer>
WorkerCall(const char*, Answer (Worker::*)(const Request&, Deadline))
    -> WorkerCall<Request, Answer>;

namespace worker_calls {

inline constexpr WorkerCall kStatus{"status", &Worker::status};
inline constexpr WorkerCall kOpen{"open", &Worker::open};
inline constexpr WorkerCall kAccept{"accept", &Worker::accept};
inline constexpr WorkerCall kJoin{"join", &Worker::join};
inline constexpr WorkerCall kActivate{"activate", &Worker::activate};
inline constexpr WorkerCall kEnd{"end", &Worker::end};
inline constexpr WorkerCall kOpenPeer{"open_peer", &Worker::open_peer};
inline constexpr WorkerCall kDialPeer{"dial_peer", &Worker::dial_peer};
inline constexpr WorkerCall kAttachPeer{"attach_peer", &Worker::attach_peer};
inline constexpr WorkerCall kStaging{"staging", &Worker::staging};
inline constexpr WorkerCall kReceive{"receive", &Worker::receive};
inline constexpr WorkerCall kStage{"stage", &Worker::stage};
inline constexpr WorkerCall kRestage{"restage", &Worker::restage};
inline constexpr WorkerCall kPause{"pause", &Worker::pause};
inline constexpr WorkerCall kSwap{"swap", &Worker::swap_in};
inline constexpr WorkerCall kResume{"resume", &Worker::resume};
inline constexpr WorkerCall kRenew{"renew", &Worker::renew};
inline constexpr WorkerCall kAbort{"abort", &Worker::abort_update};
inline constexpr WorkerCall kHash{"hash", &Worker::hash};
inline constexpr WorkerCall kRelease{"release", &Worker::release};
inline constexpr WorkerCall kLeave{"leave", &Worker::leave};
inline constexpr WorkerCall kProbe{"probe", &Worker::probe};
inline constexpr WorkerCall kRetire{"retire", &Worker::retire};

}  // namespace worker_calls
}  // namespace weightsync::server_side
