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

std::optional<VllmPause::Requests> VllmPause::requests(Deadline deadline) const {
  const std::string metrics = http_request(server_.address, {}, "/metrics", nullptr, deadline).text;
  const auto running = metric_in(metrics, "vllm:num_requests_running");
  const auto waiting = metric_in(metrics, "vllm:num_requests_waiting");
  const auto preemptions = metric_in(metrics, "vllm:num_preemptions_total");
  if (!running || !waiting || !preemptions) return std::nullopt;
  return Requests{*running, *waiting,
                  *preemptions - metric_in(metrics, "vllm:request_num_preemptions_sum").value_or(0),
                  metric_in(metrics, "vllm:num_preemptions_created").value_or(0)};
}

VllmPause::Requests VllmPause::required_requests(Deadline deadline) const {
  if (const std::optional<Requests> found = requests(deadline)) return *found;
  throw Error(
      Error::kEngine,
      "vLLM has no request metrics, and only those show that every request in flight has "
      "finished. Start it without --disable-log-stats, or give in_flight='keep' or 'abort'");
}

bool VllmPause::may_have_preempted(const Requests& now) const {
  const double of_aborted =
      now.counted_since == settled_.counted_since ? settled_.open_preemptions : 0;
  return now.waiting > 0 && now.open_preemptions != 0 && now.open_preemptions != of_aborted;
}

void VllmPause::drain(Deadline deadline) {
  // The metrics follow the scheduler's steps by a moment.
  const auto once = [&](const auto& is_so) {
    while (true) {
      const Requests now = required_requests(deadline);
      if (is_so(now)) return now;
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      check_interrupt();
    }
  };
  while (true) {
    post("/sleep?level=0&mode=wait", deadline);
    const Requests drained = once([](const Requests& now) { return now.running == 0; });
    if (!may_have_preempted(drained)) {
      settled_ = drained;
      return;
    }
    // Preempted requests are first in the queue, so a short run admits few others.
    resume(deadline);
    const Deadline latest = after(1);
    const Requests run = once([&](const Requests& now) {
      return now.running > 0 || now.waiting != drained.waiting || Clock::now() > latest;
    });
    if (run.waiting == 0) settled_ = run;
  }
}

// /pause would turn new requests away while the others end. A sleep of level 0 queues them. The
// cache of processed images stays: it owes nothing to the weights, and queued requests refer to it.
void VllmPause::pause(InFlight in_flight, Deadline deadline) {
  if (in_flight == InFlight::kAbort) post("/sleep?level=0&mode=abort", deadline);
  try {
    if (in_flight == InFlight::kFinish) drain(deadline);
  } catch (const Error&) {
    if (!has_passed(deadline)) throw;
    throw Error(Error::kEngine,
                "vLLM's requests in flight did not finish in time. Raise the publisher's timeout, "
                "or give in_flight='keep' or 'abort'");
  }
  post("/pause?mode=keep&clear_cache=true", deadline);
}

void VllmPause::extend(InFlight in_flight, bool is_half_loaded, Deadline deadline) {
  const auto has_begun_some = [&](const Requests& now) {
    return now.running > 0 || may_have_preempted(now);
  };
  if (in_flight == InFlight::kFinish && has_begun_some(required_requests(deadline))) {
    throw Error(Error::kEngine,
                "vLLM is paused with half-generated requests, which cannot finish on the old "
                "version. Resume it or abort them first, or give in_flight='keep' or 'abort'");
  }
  if (in_flight == InFlight::kAbort) {
    const std::optional<Requests> now = requests(deadline);
    if (!now || has_begun_some(*now)) post("/abort_requests", deadline);
  }
  // With experts under data parallelism, each pause runs a forward pass.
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
    // With experts under data parallelism, vLLM refuses while a drain is pending. This ends it.
    post("/pause?mode=keep&clear_cache=false", deadline);
    post("/wake_up?tags=scheduling", deadline);
  }
}

}  // namespace weightsync
