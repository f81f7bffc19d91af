#include "sync/delivery/forecast.h"

namespace weightsync {

std::map<std::string, int64_t> bytes_by_transport(Group& group, const EngineLink& link,
                                                  const OutputRanges& outputs, Locality host) {
  int64_t near = 0;
  for (size_t worker = 0; worker < link.localities.size(); ++worker) {
    if (link.localities[worker] != host) continue;
    for (const Chunk& chunk : chunks_for(link.planned, worker, outputs, host)) near += chunk.size;
  }
  group.sum({&near, 1});
  return {{std::string(link.transport.near), near},
          {std::string(link.transport.far), link.full_bytes - near}};
}

std::vector<WorkerStaging> staging_of(Group& group, const EngineLink& link, bool in_buckets,
                                      Deadline deadline) {
  return group.broadcast_result([&]() -> Json {
    if (!link.engine.control) return nullptr;
    try {
      return ask(link.engine.control, calls::kStaging, {link.session, in_buckets}, deadline);
    } catch (const Error& error) {
      throw restated(error, link.engine.name + ": ", Error::kEngine);
    }
  });
}

}  // namespace weightsync
