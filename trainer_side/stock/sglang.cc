#include "trainer_side/stock/server.h"

namespace weightsync::trainer_side::stock {
namespace {

// It tells only of a quantisation that a flag has asked for, though a model's name often does.
Served served_by_sglang(const Json& info) {
  const std::string model = text_at(info, "/model_path");
  const bool is_quantised = !text_at(info, "/quantization").empty() ||
                            model.find("FP8") != std::string::npos ||
                            model.find("-fp8") != std::string::npos;
  return {model, text_at(info, "/tokenizer_path"), text_at(info, "/revision"),
          dtype_from_torch(text_at(info, "/dtype")),
          is_quantised ? std::optional(true) : std::nullopt};
}

// Unless it is paused, its own reload waits for the requests in flight, and holds new ones.
class Sglang final : public Server {
 public:
  using Server::Server;

  int64_t packing() const override {
    throw Error("SGLang takes broadcasts only from a torch process group");
  }

  void begin(InFlight in_flight, Deadline deadline) override {
    aborts_ = in_flight == InFlight::kAbort;
    if (in_flight == InFlight::kKeep) pause(deadline);
  }

  void load(const Path& folder, int64_t step, Deadline deadline) override {
    is_touched_ = true;
    const Json answer = http().ask("/update_weights_from_disk",
                                   {{"model_path", folder.string()},
                                    {"weight_version", cat(step)},
                                    {"abort_all_requests", aborts_},
                                    {"load_format", "auto"},
                                    {"flush_cache", true}},
                                   deadline);
    if (answer.at("success") != true) throw Error(answer.value("message", "its reload failed"));
  }

  Checksums checksums(Deadline deadline) const override {
    const Json answer = http().ask_if_there("/weights_checker", {{"action", "checksum"}}, deadline);
    if (!answer.contains("per_engine_checksum")) return {};
    return {{"", dump_json(answer["per_engine_checksum"])}};
  }

  // It does not say whether it is paused, as an earlier trainer may have left it.
  void end(int64_t /*step*/, Deadline deadline) override {
    is_touched_ = false;
    if (may_be_paused_) resume(deadline);
  }

  // Not every release can roll back, and none says reliably whether it has.
  std::string recover(Deadline deadline) override {
    is_touched_ ? pause(deadline) : resume(deadline);
    return is_touched_ ? kServesNothing : kServesAsBefore;
  }

 private:
  void pause(Deadline deadline) {
    may_be_paused_ = true;
    http().ask("/pause_generation", {{"mode", "retract"}}, deadline);
  }
  void resume(Deadline deadline) {
    http().ask("/continue_generation", Json::object(), deadline);
    may_be_paused_ = false;
  }

  bool aborts_ = false;
  bool may_be_paused_ = true;
  bool is_touched_ = false;
};

}  // namespace

std::unique_ptr<Server> sglang_server(const ForeignServer& http, const Identity& identity) {
  if (minor_release(identity.release).value_or(5) < 5)
    throw Error(cat("it is SGLang ", identity.release, ", and 0.5 is the oldest that works"));
  const std::string drafting = text_at(identity.info, "/speculative_algorithm");
  if (!drafting.empty() && drafting != "NGRAM")
    throw Error(cat("SGLang would load each version into its ", drafting, " draft model too"));
  return std::make_unique<Sglang>(http, served_by_sglang(identity.info));
}

}  // namespace weightsync::trainer_side::stock
