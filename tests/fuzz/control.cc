// Fuzzes an engine's control calls. Each input line is a call's name and its body. When a call
// opens a session, the target also dials it, and later lines use its key.
#include "server_side/receiver.h"
#include "sync/base/log.h"
#include "tests/fuzz/fuzz.h"

namespace weightsync {

void fuzz(std::string_view input) {
  using namespace server_side;
  log::divert_to(-1);
  const Manifest slots{{{"a"}, {0, 8}, DType::kBF16}, {{"b"}, {3}, DType::kF32}};
  std::vector<float> memory(3);
  std::vector views{
      TensorView::contiguous(nullptr, DType::kBF16, {0, 8}),
      TensorView::contiguous(reinterpret_cast<std::byte*>(memory.data()), DType::kF32, {3})};
  const EngineModel declared{{slots, {whole_of({0, 8}), whole_of({3})}},
                             {[&](bool /*is_paused*/) { return share_views(views); }}};
  const server_side::Receiver receiver([&] { return EngineModel(declared); }, {},
                                       {.listens = false});
  const std::shared_ptr<Coordinator> coordinator = receiver.own_coordinator();
  const Json hash = coordinator->control("slots", nullptr)["hash"];

  Json session;
  std::unique_ptr<Sender> sender;
  std::istringstream lines{std::string(input)};
  for (std::string call, text; lines >> call && std::getline(lines, text);) {
    may_refuse([&] {
      Json body = parse_json(text, "the request");
      if (call == "dial_peer") return;  // it would dial the address in the input
      if (!body.is_object() || !coordinator->has_call(call, true) || call == "offer_download")
        return;
      body["timeout"] = 0;
      const Json blank = "";
      if (body.value("slots_hash", Json()) == blank) body["slots_hash"] = hash;
      Json& update = body.value("update", Json()).is_object() ? body["update"] : body;
      Json& id = update.value("session", Json()).is_object() ? update["session"] : update;
      if (id.value("key", Json()) == blank) id["key"] = session;
      const Json answer = coordinator->control(call, body);
      if (answer.value("addresses", Json()).empty() || body["transport"] != "shm") return;
      session = answer["session"];
      sender = shm_transport().dial({.key = session}, answer["addresses"][0]["address"], after(5));
    });
  }
  coordinator->control("", nullptr);
}

}  // namespace weightsync
