// Muon's product: the kernel and its launcher.
#include <map>
#include <mutex>
#include <tuple>

#include "base/table.hpp"
#include "hopper/epilogue.cuh"
#include "hopper/launch.hpp"
#include "hopper/main_loop.cuh"
#include "hopper/product.hpp"
#include "hopper/schedule.hpp"
#include "runtime/cuda_backend.hpp"

namespace shardstep::cuda::hopper {

// It has linkage, or nvcc would warn in a build for another card that it is unused.
class Consumer {
 public:
  __device__ Consumer(const Job& job, Shared shared, int index)
      : job_(job), index_(index), loop_(shared), epilogue_(job, shared, index) {}

  __device__ __forceinline__ void run() {
    each_tile(job_, [&](const Tile& tile) {
      const int strip = strip_of(index_);
      const int needed = job_.symmetric() && tile.row == tile.col ? strip + 1 : kTileBoxes;
      const Corner corner{tile.col * kTile, tile.row * kTile + strip * kBox, tile.matrix};
      const int a = job_.reuses_b(tile) ? kConsumers + strip : index_;
      switch (min(needed, job_.cols - tile.col * kTileBoxes)) {
        case 1:
          return compute<1>(corner, a);
        case 2:
          return compute<2>(corner, a);
        case 3:
          return compute<3>(corner, a);
        default:
          return compute<4>(corner, a);
      }
    });
    epilogue_.finish();
  }

 private:
  template <int kBoxes>
  __device__ __forceinline__ void compute(Corner corner, int a) {
    const Strip strip{corner, kBoxes};
#pragma unroll 1
    for (int step = 0; step < job_.steps; ++step) {
      loop_.step<kBoxes>(step, a, job_.layout(corner.row, corner.col, step));
      epilogue_.advance(step, strip);
    }
    epilogue_.hold<kBoxes>(loop_.sums(), strip);
  }

  const Job& job_;
  int index_;
  MainLoop<Float16> loop_;
  Epilogue epilogue_;
};

namespace {

__global__ __launch_bounds__(kBlockThreads,
                             1) void product_kernel(const __grid_constant__ Job job) {
#if SHARDSTEP_HOPPER
  run_roles(job, [&](Shared shared, int index) { Consumer(job, shared, index).run(); });
#endif
}

constexpr int kAnySide = 1 << 30;

// Tiles on a symmetric operand's diagonal are whole, and are read as the product asks.
int turn_of(Product::Operand operand, bool across) {
  if (operand.symmetric) return across ? 0 : kTile;
  return across ? INT32_MIN : INT32_MAX;
}

// Whether a never turns before b, as in all of Muon's products.
bool has_layouts(const Product& product) {
  const auto& [a, b] = std::tie(product.a, product.b);
  if (!b.transposed && !b.symmetric) return true;
  return !a.transposed && (!a.symmetric || (b.symmetric && product.symmetric));
}

CUtensorMap dense_map(Product::Operand operand, std::int64_t rows, std::int64_t cols,
                      std::int64_t batch) {
  if (operand.transposed) std::swap(rows, cols);
  return map_of(operand.data, rows, cols, cols, batch);
}

// Most of an iteration's products have the same tiles.
std::shared_ptr<const DeviceArray<Tile>> shared_schedule(int device, const Product& product,
                                                         int clusters) {
  using Key = std::tuple<int, std::int64_t, std::int64_t, std::int64_t, std::int64_t, bool, bool>;
  static std::mutex mutex;
  static auto* const known = new std::map<Key, std::weak_ptr<const DeviceArray<Tile>>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(*known, [](const auto& entry) { return entry.second.expired(); });
  auto& entry = (*known)[{device, product.m, product.n, product.k, product.batch, product.symmetric,
                          product.backwards}];
  auto tiles = entry.lock();
  if (!tiles) {
    tiles =
        std::make_shared<DeviceArray<Tile>>(backend(device), schedule(product, clusters), Stream{});
    entry = tiles;
  }
  return tiles;
}

class HopperProduct final : public PlannedProduct {
 public:
  HopperProduct(int device, const Product& product)
      : device_(device),
        product_(product),
        launcher_(reinterpret_cast<const void*>(product_kernel)),
        tiles_(shared_schedule(device, product, launcher_.clusters())) {
    const auto boxes = [](std::int64_t size) { return static_cast<int>((size + kBox - 1) / kBox); };
    const auto& [a, b, c, d, m, n, k, batch, alpha, beta, symmetric, backwards] = product;
    job_ = {.a = {},
            .b = {},
            .c = {},
            .d = {},
            .tiles = tiles_->data(),
            .steps = std::max(boxes(k), Epilogue::kSteps),  // Steps past k add zeros.
            .cols = boxes(n),
            .alpha = alpha,
            .beta = beta,
            .factors = nullptr,
            .a_turns = turn_of(a, a.transposed),
            .b_turns = turn_of(b, !b.transposed),
            .mirror_span = symmetric ? kAnySide : 0,
            .squares = symmetric && a.data == b.data && a.transposed != b.transposed,
            .overlaps = false};
    map_matrices();
  }

  void run(Stream stream) override { launch(false, stream); }
  void run_beside(Stream stream) override { launch(true, stream); }
  bool links() const override { return true; }
  void leave_unmirrored() override { job_.mirror_span = std::min(job_.mirror_span, kTile); }

  void shift(std::intptr_t bytes) override {
    const DeviceScope scope(device_);
    product_.shift(bytes);
    map_matrices();
  }

  const float** factors() override { return &job_.factors; }

 private:
  void launch(bool overlaps, Stream stream) {
    const DeviceScope scope(device_);
    job_.overlaps = overlaps;
    launcher_.launch(&job_, stream);
  }

  void map_matrices() {
    const auto& [a, b, c, d, m, n, k, batch, alpha, beta, symmetric, backwards] = product_;
    job_.a = dense_map(a, m, k, batch);
    job_.b = dense_map(b, k, n, batch);
    job_.c = dense_map({beta != 0 ? c : d}, m, n, batch);
    job_.d = dense_map({d}, m, n, batch);
  }

  Job job_{};
  int device_;
  Product product_;
  Launcher launcher_;
  std::shared_ptr<const DeviceArray<Tile>> tiles_;
};

}  // namespace

std::unique_ptr<PlannedProduct> plan(int device, const Product& product) {
  const DeviceScope scope(device);
  const bool fits = std::max(product.m, product.n) < std::int64_t{INT16_MAX} * kTile &&
                    product.k < INT32_MAX - kBox;
  if (!is_present(device) || !fits || !has_layouts(product)) return nullptr;
  return std::make_unique<HopperProduct>(device, product);
}

}  // namespace shardstep::cuda::hopper
