#include "sync/engines/vllm_pause.h"

#include <thread>

#include "sync/base/interrupt.h"

namespace weightsync {

std::optional<double> metric_in(const std::string& metrics, std::string_view name,
                                std::string_view label) {
  const std::string start = cat(name, "{");
  std::istringstream lines(metrics);
  std::optional<double> sum;
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(start) || line.find(label) == std::string::npos) continue;
    sum = sum.value_or(0) + std::strtod(&line[line.rfind(' ') + 1], nullptr);
  }
  return sum;
}

Json VllmPause::post(const std::string& path, Deadline deadline) const {
  return server_.ask(path, Json::object(), deadline);
}

std::optional<VllmPause::RequestMetrics> VllmPause::read_metrics(Deadline deadline) const {
  const std::string metrics = http_request(server_.address, {}, "/metrics", nullptr, deadline).text;
  const auto running = metric_in(metrics, "vllm:num_requests_running");
  const auto waiting = metric_in(metrics, "vllm:num_requests_waiting");
  const auto preemptions = metric_in(metrics, "vllm:num_preemptions_total");
  if (!running || !waiting || !preemptions) return std::nullopt;
  return RequestMetrics{
      *running, *waiting,
      *preemptions - metric_in(metrics, "vllm:request_num_preemptions_sum").value_or(0),
      metric_in(metrics, "vllm:num_preemptions_created").value_or(0)};
}

VllmPause::RequestMetrics VllmPause::require_metrics(Deadline deadline) const {
  if (const std::optional<RequestMetrics> found = read_metrics(deadline)) return *found;
  throw Error(
      Error::kEngine,
      "vLLM has no request metrics, and only those show that every request in flight has "
      "finished. Start it without --disable-log-stats, or give in_flight='keep' or 'abort'");
}

bool VllmPause::may_have_preempted(const RequestMetrics& now) const {
  const double aborted_preemptions =
      now.counted_since == baseline_.counted_since ? baseline_.open_preemptions : 0;
  return now.waiting > 0 && now.open_preemptions != 0 &&
         now.open_preemptions != aborted_preemptions;
}

// Repeats these steps until no request is half generated:
// 1. Stop admitting requests, and wait until none is running.
// 2. Return if the metrics rule out a preempted request in the queue.
// 3. Resume until the scheduler has taken a request from the queue, for at most a second.
void VllmPause::drain(Deadline deadline) {
  // The metrics lag slightly behind the scheduler.
  const auto poll_until = [&](const auto& condition) {
    while (true) {
      const RequestMetrics now = require_metrics(deadline);
      if (condition(now)) return now;
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      check_interrupt();
    }
  };
  while (true) {
    post("/sleep?level=0&mode=wait", deadline);
    const RequestMetrics drained =
        poll_until([](const RequestMetrics& now) { return now.running == 0; });
    if (!may_have_preempted(drained)) {
      baseline_ = drained;
      return;
    }
    // Preempted requests are first in the queue, so a short run admits few others.
    resume(deadline);
    const Deadline latest = after(1);
    const RequestMetrics run = poll_until([&](const RequestMetrics& now) {
      return now.running > 0 || now.waiting != drained.waiting || Clock::now() > latest;
    });
    if (run.waiting == 0) baseline_ = run;
  }
}

// /pause would reject new requests while the others finish, whereas a sleep of level 0 queues them.
// The cache of processed images is kept, because it does not depend on the weights and queued
// requests refer to it.
void VllmPause::pause(InFlight in_flight, Deadline deadline) {
  if (in_flight == InFlight::kAbort) post("/sleep?level=0&mode=abort", deadline);
  try {
    if (in_flight == InFlight::kFinish) drain(deadline);
  } catch (const Error&) {
    if (!has_passed(deadline)) throw;
    throw Error(Error::kEngine,
                "vLLM's requests in flight did not finish in time. Raise drain_timeout, "
                "or give in_flight='keep' or 'abort'");
  }
  post("/pause?mode=keep&clear_cache=true", deadline);
}

void VllmPause::extend(InFlight in_flight, bool is_half_loaded, Deadline deadline) {
  const auto has_started_requests = [&](const RequestMetrics& now) {
    return now.running > 0 || may_have_preempted(now);
  };
  if (in_flight == InFlight::kFinish && has_started_requests(require_metrics(deadline))) {
    throw Error(Error::kEngine,
                "vLLM is paused with half-generated requests, which cannot finish on the old "
                "version. Resume it or abort them first, or give in_flight='keep' or 'abort'");
  }
  if (in_flight == InFlight::kAbort) {
    const std::optional<RequestMetrics> now = read_metrics(deadline);
    if (!now || has_started_requests(*now)) post("/abort_requests", deadline);
  }
  // For an MoE model with data parallelism, each pause runs a forward pass, which half-loaded
  // weights must not do.
  is_half_loaded ? clear_caches(deadline) : pause(InFlight::kKeep, deadline);
}

void VllmPause::clear_caches(Deadline deadline) const {
  const Json cleared =
      post("/reset_prefix_cache?reset_running_requests=true&reset_external=true", deadline);
  if (cleared.contains("success") && cleared["success"] == false)
    throw Error(Error::kEngine, "vLLM could not clear its prefix cache");
  post("/reset_encoder_cache", deadline);
}

void VllmPause::resume(Deadline deadline) const {
  try {
    post("/wake_up?tags=scheduling", deadline);
  } catch (const Error&) {
    if (has_passed(deadline)) throw;
    // For an MoE model with data parallelism, vLLM refuses to wake up while a drain is pending.
    // This pause ends the drain.
    post("/pause?mode=keep&clear_cache=false", deadline);
    post("/wake_up?tags=scheduling", deadline);
  }
}

}  // namespace weightsync
