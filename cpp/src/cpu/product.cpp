// Matrix products as fixed tiles, each one call of a single-threaded OpenBLAS. Its own threads
// would cut the work by their number, and the result's last bits would follow.
#include <pthread.h>

#include <algorithm>
#include <limits>
#include <mutex>
#include <vector>

#include "base/library.hpp"
#include "base/text.hpp"
#include "cpu/access.hpp"
#include "cpu/cpu_backend.hpp"
#include "cpu/threads.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cpu {
namespace {

constexpr std::int64_t kTile = 256;

// The thread count may be the whole process's, so products take turns to change it.
std::mutex turn;

struct Blas {
  static constexpr int kRowMajor = 101;
  static constexpr int kAsIs = 111;
  static constexpr int kTransposed = 112;
  using Sgemm = void(int, int, int, int, int, int, float, const float*, int, const float*, int,
                     float, float*, int);

  // A fork takes a turn too, or the child would find our lock and OpenBLAS's held for ever. These
  // handlers are registered after OpenBLAS's own, so they run around them.
  Blas() {
    pthread_atfork([] { turn.lock(); }, [] { turn.unlock(); }, [] { turn.unlock(); });
  }

  static const Blas& get() {
    static const Blas blas;
    return blas;
  }

  Library library{
      "openblas",
      {"libscipy_openblas.so", "libopenblas.so.0"},
      "matrix products on the CPU need OpenBLAS; install scipy-openblas32 or the system's package"};
  std::string prefix = library.has("scipy_cblas_sgemm") ? "scipy_" : "";
  Sgemm* sgemm = library.get<Sgemm>(prefix + "cblas_sgemm");

  enum class Threads : std::uint8_t { kNone, kOwn, kOpenMp };
  Threads threads{
      static_cast<std::uint8_t>(library.get<int()>(prefix + "openblas_get_parallel")())};
  // Over OpenMP the count is each thread's, and OpenBLAS's own setter frees buffers under others.
  bool counts_each_thread = threads == Threads::kOpenMp && library.has("omp_set_num_threads");
  // A build without threads has no locks either.
  bool reentrant = threads == Threads::kOwn || counts_each_thread;
  int (*get_threads)() = library.get<int()>(counts_each_thread
                                                ? "omp_get_max_threads"
                                                : prefix + "openblas_get_num_threads");
  void (*set_threads)(int) = library.get<void(int)>(counts_each_thread
                                                        ? "omp_set_num_threads"
                                                        : prefix + "openblas_set_num_threads");
};

struct Tile {
  std::int64_t row;
  std::int64_t col;
  std::int64_t rows;
  std::int64_t cols;
};

std::vector<Tile> tiles_of(std::int64_t m, std::int64_t n, bool lower_triangle) {
  std::vector<Tile> tiles;
  for (std::int64_t row = 0; row < m; row += kTile) {
    for (std::int64_t col = 0; col < (lower_triangle ? row + 1 : n); col += kTile)
      tiles.push_back({row, col, std::min(kTile, m - row), std::min(kTile, n - col)});
  }
  return tiles;
}

// Calls `body(matrix, tile)` for each tile of each matrix, where BLAS takes one thread.
template <class Body>
void each_tile(const std::vector<Tile>& tiles, std::int64_t batch, std::int64_t k, Body body) {
  const Blas& blas = Blas::get();
  const std::scoped_lock lock(turn);
  const int threads = blas.get_threads();
  blas.set_threads(1);
  const auto each = static_cast<std::int64_t>(tiles.size());
  const std::int64_t work = tiles.front().rows * tiles.front().cols * k;
  const std::int64_t tasks = batch * each;
  parallel_for(tasks, blas.reentrant ? 1 + (1 << 21) / work : tasks, [&](std::int64_t task) {
    if (blas.counts_each_thread) blas.set_threads(1);
    body(task / each, tiles[task % each]);
  });
  blas.set_threads(threads);
}

// That tile of d = alpha op(a) op(b) + beta d. `corner` is the tile's first float.
void multiply_tile(const Multiplication::Operand& a, const Multiplication::Operand& b,
                   std::int64_t k, const Tile& tile, float* corner, std::int64_t pitch, float alpha,
                   float beta) {
  Blas::get().sgemm(Blas::kRowMajor, a.transposed ? Blas::kTransposed : Blas::kAsIs,
                    b.transposed ? Blas::kTransposed : Blas::kAsIs, static_cast<int>(tile.rows),
                    static_cast<int>(tile.cols), static_cast<int>(k), alpha,
                    static_cast<const float*>(a.data) + tile.row * (a.transposed ? 1 : a.pitch),
                    static_cast<int>(a.pitch),
                    static_cast<const float*>(b.data) + tile.col * (b.transposed ? b.pitch : 1),
                    static_cast<int>(b.pitch), beta, corner, static_cast<int>(pitch));
}

void multiply_and_round(const Multiplication& product, const Tile& tile) {
  std::vector<float> sums(tile.rows * tile.cols);
  multiply_tile(product.a, product.b, product.k, tile, sums.data(), tile.cols, 1, 0);
  for (float& sum : sums) sum *= *product.factor;
  for (std::int64_t i = 0; i < tile.rows; ++i) {
    write({.data = product.d, .scalar = product.result},
          {(tile.row + i) * product.pitch + tile.col, static_cast<int>(tile.cols)},
          &sums[i * tile.cols]);
  }
}

void check_sides(std::initializer_list<std::int64_t> sides) {
  if (const std::int64_t longest = std::max(sides); longest > std::numeric_limits<int>::max())
    throw ValueError(cat("a matrix has a side of ", longest, ", expected less than 2^31"));
}

class TiledProduct final : public PlannedProduct {
 public:
  explicit TiledProduct(const Product& product)
      : product_(product), tiles_(tiles_of(product.m, product.n, product.symmetric)) {
    Blas::get();  // So that a missing library is told before a step begins.
  }

  void run(Stream /*stream*/) override {
    each_tile(tiles_, product_.batch, product_.k,
              [&](std::int64_t matrix, const Tile& tile) { compute(matrix, tile); });
  }

  void shift(std::intptr_t bytes) override { product_.shift(bytes); }

 private:
  void compute(std::int64_t matrix, const Tile& tile) const {
    const auto& [a, b, c, d, m, n, k, batch, alpha, beta, symmetric, backwards] = product_;
    const float* left = static_cast<const float*>(a.data) + matrix * m * k;
    const float* right = static_cast<const float*>(b.data) + matrix * k * n;
    float* whole = static_cast<float*>(d) + matrix * m * n;
    const std::int64_t corner = tile.row * n + tile.col;
    for (std::int64_t i = 0; beta != 0 && i < tile.rows; ++i) {
      const float* added = static_cast<const float*>(c) + matrix * m * n;
      std::copy_n(added + corner + i * n, tile.cols, whole + corner + i * n);
    }
    multiply_tile({left, a.transposed ? m : k, a.transposed},
                  {right, b.transposed ? k : n, b.transposed}, k, tile, whole + corner, n, alpha,
                  beta);
    if (symmetric && tile.row != tile.col) mirror(whole, tile);
  }

  void mirror(float* whole, const Tile& tile) const {
    constexpr std::int64_t kBand = 16;
    const std::int64_t end = tile.row + tile.rows;
    for (std::int64_t band = tile.row; band < end; band += kBand) {
      for (std::int64_t j = tile.col; j < tile.col + tile.cols; ++j) {
        for (std::int64_t i = band; i < std::min(end, band + kBand); ++i) {
          whole[j * product_.n + i] = whole[i * product_.n + j];
        }
      }
    }
  }

  Product product_;
  std::vector<Tile> tiles_;
};

}  // namespace

std::unique_ptr<PlannedProduct> CpuBackend::plan_product(const Product& product,
                                                         void* /*workspace*/) {
  check_sides({product.m, product.n, product.k});
  return std::make_unique<TiledProduct>(product);
}

void CpuBackend::multiply(const Multiplication& product, const Flat& /*workspace*/,
                          Stream /*stream*/) {
  check_sides({product.m, product.k, product.a.pitch, product.b.pitch, product.pitch});
  each_tile(tiles_of(product.m, product.n, false), 1, product.k,
            [&](std::int64_t /*matrix*/, const Tile& tile) {
              if (product.factor != nullptr) return multiply_and_round(product, tile);
              float* corner = static_cast<float*>(product.d) + tile.row * product.pitch + tile.col;
              multiply_tile(product.a, product.b, product.k, tile, corner, product.pitch, 1,
                            product.adds ? 1 : 0);
            });
}

std::string blas_path() { return Blas::get().library.path_of(Blas::get().prefix + "cblas_sgemm"); }

}  // namespace shardstep::cpu
