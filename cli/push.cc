#include <iomanip>
#include <iostream>

#include "cli/commands.h"
#include "sync/checkpoint_folder.h"
#include "sync/engine_control.h"
#include "trainer_side/publisher.h"

namespace weightsync::cli {
namespace {

using namespace trainer_side;

void require_intact(const CheckpointFolder& folder, const std::string& path) {
  if (!folder.record) return;
  const std::vector<std::string> damage = folder.damage(digests_of(folder.tensors, folder.views));
  if (!damage.empty()) {
    throw Error(Error::kCheckpoint, cat(path, " is damaged, and was not pushed: ", damage.front(),
                                        ". `weightsync verify` lists every such tensor"));
  }
}

// The folder's tensors under the names by which the engine would load them.
Model model_for(const CheckpointFolder& folder, const Address& engine, const Access& access) {
  Manifest tensors = folder.tensors;
  Model model;
  try {
    const Json slots = await_slots(engine_control(engine, access.token), after(access.timeout));
    for (const size_t i : apply_load_rules(tensors, slots.at("slots"), load_rules_in(slots))) {
      tensors[i].role = Role::kUnknown;
      model.tensors.push_back({{.info = tensors[i], .view = folder.views[i]}});
    }
  } catch (const std::exception& error) {
    throw restated(error, cat("cannot push to ", engine.url(), ": "));
  }
  return model;
}

}  // namespace

int push(const PushArguments& arguments, const Access& access) {
  const CheckpointFolder folder(arguments.folder);
  if (folder.record && folder.record->exported != "model") {
    const std::string& kind = folder.record->exported;
    throw Error(Error::kCheckpoint,
                cat(arguments.folder,
                    kind == "adapter"
                        ? " holds an adapter, not a whole model. Push its base, with --adapter"
                        : " was saved with export=\"" + kind + "\", and holds no whole model"));
  }
  require_intact(folder, arguments.folder);
  const Model model = model_for(folder, Address::parse(arguments.urls.front()), access);
  const Describe describe = [&] { return Model(model); };
  Publisher publisher(std::make_shared<Alone>(), describe,
                      {.urls = arguments.urls,
                       .transport = arguments.transport,
                       .token = access.token,
                       .timeout = access.timeout,
                       .connect_timeout = access.timeout,
                       .is_push = true,
                       .force = arguments.force});
  const auto update = publisher.publish(describe, folder.record ? folder.record->step : 0, false);
  publisher.close(false);
  const Report report = update->wait(Update::kUntilAll, Clock::now()).value_or(Report());
  for (const EngineReport& engine : report.engines) {
    std::cout << engine.name << " serves step " << report.step << std::fixed << std::setprecision(1)
              << " (" << static_cast<double>(engine.bytes_sent) / 1e6 << " MB over "
              << engine.transport << " in " << std::setprecision(2) << report.serving_seconds
              << " s)\n";
  }
  return 0;
}

}  // namespace weightsync::cli
