#include "trainer_side/model/call_header.h"

namespace weightsync::trainer_side {

std::string CallHeader::text() const {
  switch (call) {
    case kConnect:
      return "Publisher()";
    case kPublish:
      return cat("publish(", step, save != 0 ? ", save=True)" : ")");
    case kSave:
      return cat("save(", step, ")");
    case kClose:
      return "close()";
    case kRelease:
      return "release()";
    case kExplain:
      return "explain()";
    default:
      return "full_tensors()";
  }
}

void throw_if_any_refuses(Group& group, const std::exception_ptr& refusal) {
  group.run_on_all([&] {
    try {
      if (refusal) std::rethrow_exception(refusal);
    } catch (const std::exception& error) {
      throw restated(error, group.size() > 1 ? cat("on rank ", group.rank(), ": ") : "");
    }
  });
}

RankStatus exchange_call_header(Group& group, const CallHeader& header, const RankStatus& status,
                                const std::exception_ptr& refusal) {
  // The ranks' headers are equal if no bit is set both in a header and in a header's complement.
  using Bits = std::array<uint64_t, 2>;
  struct Opening {
    Bits ones;
    Bits zeros;
    RankStatus status;
    uint64_t has_refusal;
  };
  const auto bits = std::bit_cast<Bits>(header);
  Opening all{bits, {~bits[0], ~bits[1]}, status, refusal ? 1U : 0U};
  try {
    all = group.bitwise_or(all);
  } catch (const GroupError& error) {
    throw GroupError(cat("another rank has died, or did not make this call in time (", error.what(),
                         "). Every rank of the group must make it, or else pass group="));
  }
  if (all.has_refusal != 0) throw_if_any_refuses(group, refusal);
  if ((all.ones[0] & all.zeros[0]) == 0 && (all.ones[1] & all.zeros[1]) == 0) return all.status;
  const std::vector<CallHeader> headers = group.gather(header);
  const auto other =
      std::ranges::find_if(headers, [&](const CallHeader& each) { return each != headers[0]; });
  throw Error(cat("rank ", other - headers.begin(), " called ", other->text(),
                  " while rank 0 called ", headers[0].text(),
                  ". Every rank must make the same calls"));
}

}  // namespace weightsync::trainer_side
