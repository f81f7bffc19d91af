#include "trainer_side/gathered/stock/server.h"

namespace weightsync::trainer_side::stock {
namespace {

const std::map<std::string_view, std::string>& torch_names() {
  static const std::map<std::string_view, std::string> kNames{{"F32", "float32"},
                                                              {"BF16", "bfloat16"},
                                                              {"F16", "float16"},
                                                              {"F64", "float64"},
                                                              {"F8_E4M3", "float8_e4m3fn"},
                                                              {"F8_E5M2", "float8_e5m2"},
                                                              {"C64", "complex64"},
                                                              {"BOOL", "bool"},
                                                              {"U8", "uint8"},
                                                              {"I8", "int8"},
                                                              {"U16", "uint16"},
                                                              {"I16", "int16"},
                                                              {"U32", "uint32"},
                                                              {"I32", "int32"},
                                                              {"U64", "uint64"},
                                                              {"I64", "int64"},
                                                              {"F8_E8M0", "float8_e8m0fnu"},
                                                              {"F8_E4M3FNUZ", "float8_e4m3fnuz"},
                                                              {"F8_E5M2FNUZ", "float8_e5m2fnuz"},
                                                              {"F4", "float4_e2m1fn_x2"}};
  return kNames;
}

}  // namespace

Error failure_to_load(const Error& cause, const Path& folder) {
  return Error(cat(cause.what(), ". It was to load ", folder.string(),
                   ". If it cannot read that, give as checkpoints= a folder that it can"));
}

std::unique_ptr<Server> server_for(const EngineApi& http, const EngineIdentity& identity) {
  return identity.kind == EngineIdentity::kSglang ? sglang_server(http, identity)
                                                  : vllm_server(http, identity);
}

std::optional<DType> dtype_from_torch(const std::string& name) {
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    if (name == torch_name_of(dtype) || name == "torch." + torch_name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

std::string torch_name_of(DType dtype) {
  return torch_names().at(name_of(dtype));
}

}  // namespace weightsync::trainer_side::stock
