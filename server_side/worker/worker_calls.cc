// A worker's end of the calls that come over HTTP, as {"request": ..., "timeout": ...}.
#include "server_side/worker/worker_calls.h"

#include <map>

namespace weightsync::server_side {
namespace {

using Handler = std::function<Json(Worker&, const Json& request, Deadline)>;

template <typename Request, typename Answer>
std::pair<const std::string, Handler> handler_of(WorkerCall<Request, Answer> call) {
  return {call.name, [call](Worker& worker, const Json& request, Deadline deadline) {
            return Json((worker.*call.method)(request.get<Request>(), deadline));
          }};
}

const std::map<std::string, Handler>& handlers() {
  using namespace calls;
  static const std::map<std::string, Handler> kHandlers{
      handler_of(kStatus),   handler_of(kOpen),  handler_of(kAccept),  handler_of(kJoin),
      handler_of(kActivate), handler_of(kEnd),   handler_of(kReceive), handler_of(kStage),
      handler_of(kRestage),  handler_of(kPause), handler_of(kSwap),    handler_of(kResume),
      handler_of(kAbort),    handler_of(kHash),  handler_of(kRelease), handler_of(kLeave),
      handler_of(kRetire)};
  return kHandlers;
}

}  // namespace

bool Worker::has_call(const std::string& call, bool with_body) const {
  return with_body && handlers().contains(call);
}

Json Worker::answer(const std::string& call, const Json& body) {
  return {{"answer", handlers().at(call)(*this, body.at("request"), deadline_in(body))}};
}

}  // namespace weightsync::server_side
