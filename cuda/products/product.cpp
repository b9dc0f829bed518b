// Chooses who multiplies. It goes by shapes and never by timing, so that results repeat.
#include "hopper/product.hpp"

#include <cstdlib>

#include "base/text.hpp"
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

bool wants_ours(const Product& product) {
  const char* setting = std::getenv("SHARDSTEP_PRODUCTS");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view choice = setting != nullptr && *setting != '\0' ? setting : "auto";
  if (choice == "auto") return ours_is_faster(product);
  if (choice == "cublas" || choice == "hopper") return choice == "hopper";
  throw ValueError(
      cat("SHARDSTEP_PRODUCTS is ", quote(choice), ", expected auto, cublas or hopper"));
}

}  // namespace

std::unique_ptr<PlannedProduct> CudaBackend::plan_product(const Product& product, void* workspace) {
  auto ours = wants_ours(product) ? hopper::plan(index_, product) : nullptr;
  return ours ? std::move(ours)
              : plan_with_blas(index_, product, workspace, traits().workspace_bytes);
}

}  // namespace shardstep::cuda
