// The Newton-Schulz iteration as a list of batched products.
//
// With X of n by m, n <= m, and R = X X^T, each step is X <- (Z + a I) X for Z = b R + c R R. The
// Gram form keeps several steps on n-by-n matrices, by updating R and the product Q of the factors:
//     R <- (Z + a I) R (Z + a I)^T,    Q <- (Z + a I) Q,    and at the end X <- Q X.
// Rounding gives R negative eigenvalues that each step amplifies, so R is recomputed from X after
// the first two steps and then after every three.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/backend.hpp"
#include "base/checks.hpp"
#include "shardstep/muon.hpp"

namespace shardstep {

// Refuses a schedule that is too long, or whose values would leave the range of the scratch.
void check_schedule(const Scope& scope, const Schedule& schedule);

bool gram_form_pays(std::int64_t rows, std::int64_t cols);

// Row-major matrices that lie one after another, stack by stack, and share their shorter side.
struct Batch {
  struct Stack {
    std::int64_t rows;
    std::int64_t cols;
    std::int64_t count;

    std::int64_t side() const { return std::min(rows, cols); }
    std::int64_t elements() const { return rows * cols * count; }
  };

  Schedule schedule;
  bool gram;
  std::vector<Stack> stacks;

  std::int64_t count() const;
  std::int64_t elements() const;
  // The matrices themselves, and everything else that the iteration needs.
  std::int64_t scratch_elements() const;
};

// Iterates on a batch that starts at `scratch`, stored times kScratchScale.
class NewtonSchulz {
 public:
  // Products that are independent of each other, one for each stack, and what may follow them.
  struct Pass {
    std::vector<std::unique_ptr<PlannedProduct>> products;
    DiagonalArgs diagonal{};  // Without matrices, nothing follows.
  };

  // A product that reads the matrices as they were given, from that one on.
  struct Reader {
    PlannedProduct* product;
    std::int64_t first;
    bool twice;
  };

  NewtonSchulz(Backend& backend, const Batch& batch, void* scratch, void* workspace);

  // Each has its own scratch. They take turns, so that one fills the card as another's pass ends.
  static void run(std::span<const NewtonSchulz> iterations, Stream stream);
  // Where in the scratch that lies afterwards, laid out and scaled as the input was.
  void* result() const { return result_; }
  // The scratch and the workspace now lie `bytes` further on.
  void shift(std::intptr_t bytes);
  // From now on each matrix is read times its factor, unless a product cannot do that.
  void take_factors(const float* factors, const float* squared_factors);
  bool has_factors() const { return has_factors_; }

 private:
  Backend* backend_;
  std::vector<Pass> passes_;
  std::vector<Reader> readers_;
  bool has_factors_ = false;
  bool linked_ = true;
  void* result_;
};

}  // namespace shardstep
