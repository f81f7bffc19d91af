// The calls that the coordinator makes to the workers. Worker 0 gets the structs themselves, and
// the other workers get them as JSON.
#pragma once

#include "server_side/worker/worker.h"

namespace weightsync::server_side {

template <typename Request, typename Answer>
struct WorkerCall {
  const char* name;
  Answer (Worker::*method)(const Request&, Deadline);
};
template <typename Request, typename Answer>
WorkerCall(const char*, Answer (Worker::*)(const Request&, Deadline))
    -> WorkerCall<Request, Answer>;

namespace calls {

constexpr WorkerCall kStatus{"status", &Worker::status};
constexpr WorkerCall kOpen{"open", &Worker::open};
constexpr WorkerCall kAccept{"accept", &Worker::accept};
constexpr WorkerCall kJoin{"join", &Worker::join};
constexpr WorkerCall kActivate{"activate", &Worker::activate};
constexpr WorkerCall kEnd{"end", &Worker::end};
constexpr WorkerCall kReceive{"receive", &Worker::receive};
constexpr WorkerCall kStage{"stage", &Worker::stage};
constexpr WorkerCall kRestage{"restage", &Worker::restage};
constexpr WorkerCall kPause{"pause", &Worker::pause};
constexpr WorkerCall kSwap{"swap", &Worker::swap_in};
constexpr WorkerCall kResume{"resume", &Worker::resume};
constexpr WorkerCall kAbort{"abort", &Worker::abort_update};
constexpr WorkerCall kHash{"hash", &Worker::hash};
constexpr WorkerCall kRelease{"release", &Worker::release};
constexpr WorkerCall kLeave{"leave", &Worker::leave};
constexpr WorkerCall kRetire{"retire", &Worker::retire};

}  // namespace calls
}  // namespace weightsync::server_side
