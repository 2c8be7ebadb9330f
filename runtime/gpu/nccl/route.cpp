#include "runtime/gpu/nccl/route.h"

#include <algorithm>
#include <map>

#include "common/wire.h"
#include "runtime/base/settings.h"

namespace hvd::gpu {
namespace {

// Larger buffers gain nothing, and are memory that the model cannot have.
constexpr size_t kMostFusionBytes = size_t{64} << 20;

Offer make_offer(Gpu* gpu, bool alone, size_t fusion_bytes) {
  Offer offer{.fusion_bytes = fusion_bytes};
  if (gpu == nullptr) return offer;
  // NCCL_HOSTID makes NCCL treat processes as being on different hosts.
  offer.gpu = std::string(gpu->uuid().begin(), gpu->uuid().end()) + environment_text("NCCL_HOSTID");
  const Gpu::Scope scope(*gpu);
  offer.kernel_problem = gpu->mover().problem();
  try {
    if (!alone) offer.nccl_version = nccl().version;
  } catch (const Error& error) {
    offer.nccl_problem = error.what();
  }
  return offer;
}

std::vector<Offer> exchange_offers(SetInStep& set, const Offer& mine) {
  std::string bytes;
  WireWriter(bytes)
      .bytes(mine.gpu)
      .number(mine.nccl_version)
      .bytes(mine.nccl_problem)
      .bytes(mine.kernel_problem)
      .number(mine.fusion_bytes);
  std::vector<Offer> offers;
  for (const std::string& theirs : set.exchange(bytes)) {
    WireReader reader(theirs);
    offers.push_back({set.describe(static_cast<int>(offers.size())), std::string(reader.bytes()),
                      reader.index(), std::string(reader.bytes()), std::string(reader.bytes()),
                      reader.number()});
  }
  return offers;
}

std::string nccl_problem_of(std::span<const Offer> offers) {
  std::map<std::string_view, const Offer*> users;
  for (const Offer& offer : offers) {
    if (!offer.nccl_problem.empty()) return cat(offer.who, " has no NCCL: ", offer.nccl_problem);
    if (offer.nccl_version != offers[0].nccl_version) {
      return cat(offers[0].who, " has NCCL ", nccl_version_text(offers[0].nccl_version), " but ",
                 offer.who, " has ", nccl_version_text(offer.nccl_version));
    }
    if (const auto [user, first] = users.emplace(offer.gpu, &offer); !first) {
      return cat(user->second->who, " and ", offer.who,
                 " share a GPU, which NCCL does not allow; choose each rank's GPU by its local "
                 "rank before its first GPU operation");
    }
  }
  return "";
}

// The first member sends its id or its excuse, so that all fail alike.
UniqueId exchange_unique_id(SetInStep& set) {
  UniqueId id{};
  std::string problem;
  std::string bytes;
  if (set.my_member() == 0) {
    try {
      nccl().check(nccl().ncclGetUniqueId(&id));
    } catch (const Error& error) {
      problem = error.what();
    }
    WireWriter(bytes).bytes(problem).bytes({id.data(), id.size()});
  }
  bytes = set.exchange(bytes).at(0);
  WireReader reader(bytes);
  problem = reader.bytes();
  if (!problem.empty()) fail(ErrorKind::system, set.describe(0), " cannot start NCCL: ", problem);
  reader.bytes().copy(id.data(), id.size());
  return id;
}

}  // namespace

std::optional<NcclType> nccl_type_of(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::int8: return NcclType::int8;
    case DType::boolean: case DType::uint8: return NcclType::uint8;
    case DType::int32: return NcclType::int32;
    case DType::uint32: return NcclType::uint32;
    case DType::int64: return NcclType::int64;
    case DType::uint64: return NcclType::uint64;
    case DType::float16: return NcclType::float16;
    case DType::bfloat16: return NcclType::bfloat16;
    case DType::float32: case DType::complex64: return NcclType::float32;
    case DType::float64: case DType::complex128: return NcclType::float64;
    default: return std::nullopt;
  }
  // clang-format on
}

Abilities Abilities::of(std::span<const Offer> offers) {
  Abilities all{offers.size(), offers[0].nccl_version, nccl_problem_of(offers), "",
                kMostFusionBytes};
  for (const Offer& offer : offers) {
    all.fusion_bytes = std::min(all.fusion_bytes, offer.fusion_bytes);
    if (all.kernel_problem.empty() && !offer.kernel_problem.empty()) {
      all.kernel_problem = cat(offer.who, " cannot run the scaling kernel: ", offer.kernel_problem);
    }
  }
  return all;
}

std::string Abilities::obstacle(const Request& request) const {
  if (!nccl_problem.empty()) return nccl_problem;
  if (request.kind != OpKind::allreduce && request.kind != OpKind::reducescatter) return "";
  const ReduceOp op = request.reduce_op;
  const bool divides = op == ReduceOp::average && members > 1;
  const bool scales = divides || request.prescale != 1 || request.postscale != 1;
  if (op == ReduceOp::adasum && members > 1) return "NCCL has no Adasum";
  for (const TensorSpec& tensor : request.tensors) {
    const DType dtype = tensor.dtype;
    if (scales && lane_of(dtype) == DType::uint8) {
      return "NCCL cannot average or scale integers exactly";
    }
    if (members == 1) continue;
    if (!nccl_type_of(dtype)) return cat("NCCL cannot reduce ", name_of(dtype));
    if (dtype == DType::bfloat16 && nccl_version < kNcclWithBfloat16) {
      return cat("NCCL ", nccl_version_text(nccl_version), " has no bfloat16, which came in 2.10");
    }
    if (is_complex(dtype) && op != ReduceOp::sum && op != ReduceOp::average) {
      return cat("NCCL has no ", name_of(op), " of complex numbers");
    }
  }
  return scales ? kernel_problem : "";
}

std::shared_ptr<const Route> agree_on_route(SetInStep& set, Gpu* gpu, size_t fusion_bytes) {
  const int size = static_cast<int>(set.ranks().size());
  const std::vector<Offer> offers = exchange_offers(set, make_offer(gpu, size == 1, fusion_bytes));
  if (std::ranges::any_of(offers, &std::string::empty, &Offer::gpu)) return nullptr;
  Route route{set.serial(), set.ranks(), set.my_member(), set.describe(set.my_member()),
              Abilities::of(offers)};
  if (size > 1 && route.abilities.nccl_problem.empty()) {
    route.communicator =
        std::make_shared<Communicator>(*gpu, exchange_unique_id(set), size, set.my_member());
  }
  return std::make_shared<const Route>(std::move(route));
}

}  // namespace hvd::gpu
