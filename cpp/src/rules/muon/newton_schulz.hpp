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
#include <variant>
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
  using Operation = std::variant<std::unique_ptr<PlannedProduct>, DiagonalArgs>;

  // A product that reads the matrices as they were given, from that one on.
  struct Reader {
    PlannedProduct* product;
    std::int64_t first;
    bool twice;
  };

  NewtonSchulz(Backend& backend, const Batch& batch, void* scratch, void* workspace);

  // Returns where in the scratch the result lies, laid out and scaled as the input was.
  void* run(Stream stream) const;
  // The scratch and the workspace now lie `bytes` further on.
  void shift(std::intptr_t bytes);
  // From now on each matrix is read times its factor, unless a product cannot do that.
  void take_factors(const float* factors, const float* squared_factors);
  bool has_factors() const { return has_factors_; }

 private:
  Backend* backend_;
  std::vector<Operation> operations_;
  std::vector<Reader> readers_;
  bool has_factors_ = false;
  void* result_;
};

}  // namespace shardstep
