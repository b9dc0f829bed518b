// Chooses who multiplies. It goes by shapes and never by timing, so that results repeat.
#include "hopper/product.hpp"

#include <cmath>
#include <cstdlib>

#include "base/layout.hpp"
#include "base/text.hpp"
#include "hopper/launch.hpp"
#include "hopper/logits.hpp"
#include "hopper/schedule.hpp"
#include "runtime/cuda_backend.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cuda {
namespace {

// Fewer tiles leave most of the card idle, and a shorter k is padded. Without a symmetry we gain
// only by hiding the epilogue and the launch, which counts for less as k grows.
bool ours_is_faster(const Product& product) {
  return (product.symmetric || product.k <= 4096) && std::min(product.n, product.k) >= 512 &&
         hopper::tile_count(product) >= 32;
}

bool wants_ours(bool is_faster) {
  const char* setting = std::getenv("SHARDSTEP_PRODUCTS");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view choice = setting != nullptr && *setting != '\0' ? setting : "auto";
  if (choice == "auto") return is_faster;
  if (choice == "cublas" || choice == "hopper") return choice == "hopper";
  throw ValueError(
      cat("SHARDSTEP_PRODUCTS is ", quote(choice), ", expected auto, cublas or hopper"));
}

// Of a symmetric result, cuBLASLt computes one triangle in four bands of rows, which is 5/8 of the
// work. A small batch would leave the card idle between them, and is computed whole.
std::int64_t band_height(const Product& product) {
  constexpr std::int64_t kTile = 256;
  constexpr double kLeastWork = 0x1p35;
  const double work = static_cast<double>(product.batch) * std::pow(product.m, 3);
  if (!product.symmetric || work < kLeastWork) return product.m;
  return std::min(product.m, round_up(product.m, 4 * kTile) / 4);
}

// cuBLAS's fast kernels want each matrix's rows to have a multiple of 8 elements, however many rows
// there are. So a long row that has none gives up its last few, which this returns as a product of
// their own.
std::optional<Multiplication> split_ragged(Multiplication& body) {
  constexpr std::int64_t kLong = 1024;
  const auto skip = [&](Multiplication::Operand& operand, bool rows, std::int64_t count) {
    const std::int64_t elements = count * (rows != operand.transposed ? operand.pitch : 1);
    operand.data = shifted(operand.data, elements * scalar_bytes(body.scalar));
  };
  const int result_bytes = scalar_bytes(body.result);
  for (const auto& [side, along_rows] :
       {std::pair{&Multiplication::m, body.a.transposed}, std::pair{&Multiplication::n, true},
        std::pair{&Multiplication::k, !body.a.transposed || body.b.transposed}}) {
    if (!along_rows || body.*side < kLong || body.*side % 8 == 0) continue;
    Multiplication rest = body;
    rest.*side %= 8;
    const std::int64_t done = body.*side -= rest.*side;
    if (side == &Multiplication::m) {
      skip(rest.a, true, done);
      rest.d = shifted(rest.d, done * rest.pitch * result_bytes);
    } else if (side == &Multiplication::n) {
      skip(rest.b, false, done);
      rest.d = shifted(rest.d, done * result_bytes);
    } else {
      skip(rest.a, false, done);
      skip(rest.b, true, done);
      rest.adds = true;
    }
    return rest;
  }
  return std::nullopt;
}

}  // namespace

std::unique_ptr<PlannedProduct> CudaBackend::plan_product(const Product& product, void* workspace) {
  auto ours = wants_ours(ours_is_faster(product)) ? hopper::plan(index_, product) : nullptr;
  if (ours) return ours;
  return plan_with_blas(index_, product, band_height(product),
                        {workspace, traits().workspace_bytes, kUInt8, Device::cuda(index_)});
}

void CudaBackend::multiply(const Multiplication& product, const Flat& workspace, Stream stream) {
  std::vector<Multiplication> parts{product};
  while (!parts.empty()) {
    Multiplication body = parts.back();
    parts.pop_back();
    while (const auto rest = split_ragged(body)) parts.push_back(*rest);
    multiply_with_blas(index_, body, workspace, stream);
  }
}

bool CudaBackend::fuses_logits(Scalar scalar) {
  return scalar != Scalar::kFloat32 && wants_ours(true) && hopper::is_present(index_);
}

void CudaBackend::fused_logits(const FusedLogits& args, Stream stream) {
  hopper::fused_logits(index_, args, stream);
}

}  // namespace shardstep::cuda
