#include "rules/muon/newton_schulz.hpp"

#include <cmath>
#include <span>

#include "base/layout.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

constexpr std::size_t kMostSteps = 99;
// The scratch holds values up to 256. These two keep R, Z and Q below that.
constexpr double kLargestSingularValue = 8;
constexpr double kLargestFactor = 128;
// The Gram form in float16 is less accurate than the plain one on small matrices.
constexpr std::int64_t kShortestGramSide = 128;

double gain(const Quintic& step, double value) {
  const double square = value * value;
  return step.a + (step.b + step.c * square) * square;
}

// Runs `value` through the steps, and says whether everything stays within range.
bool stays_in_range(const Schedule& schedule, double value) {
  for (const Quintic& step : schedule) {
    const double factor = gain(step, value);
    value *= factor;
    if (!(std::abs(step.a) + std::abs(factor) <= kLargestFactor)) return false;
    if (!(std::abs(value) <= kLargestSingularValue)) return false;
  }
  return true;
}

// How many of `steps` to take before R is recomputed.
std::size_t run_length(std::span<const Quintic> steps, std::size_t most) {
  std::size_t length = 1;
  double growth = std::abs(steps.front().a);
  while (length < std::min(most, steps.size())) {
    growth *= std::abs(steps[length].a);
    if (growth > kLargestFactor / 2) break;
    ++length;
  }
  return length;
}

// Writes down the passes, and tracks which buffer holds which matrix.
class Recorder {
 public:
  Recorder(Backend& backend, const Batch& batch, void* scratch, void* workspace)
      : backend_(&backend),
        batch_(&batch),
        workspace_(workspace),
        side_(batch.stacks.front().side()),
        x_(scratch),
        next_x_(at(x_, batch.elements())),
        r_(at(next_x_, batch.elements())),
        z_(after(r_)),
        p_(batch.gram ? after(z_) : nullptr),
        q_(batch.gram ? after(p_) : nullptr) {}

  void plain_step(const Quintic& step) {
    gram_matrix();
    square(z_, r_, {r_, true}, step.c, step.b);
    multiply_x(z_, step.a);
  }

  void gram_steps(std::span<const Quintic> steps) {
    gram_matrix();
    for (const Quintic& step : steps) {
      const bool first = &step == &steps.front();
      square(z_, r_, {r_, true}, step.c, step.b);
      if (!first) {
        square(p_, z_, {q_}, 1, step.a, q_);
        std::swap(p_, q_);
      }
      if (&step != &steps.back()) {
        square(p_, z_, {r_}, 1, step.a, r_);
        square(r_, p_, {z_, true}, 1, step.a);
      }
      if (first) {
        const auto value = static_cast<float>(step.a * kScratchScale);
        passes.back().diagonal = {z_, side_, batch_->count(), value};
        std::swap(z_, q_);
      }
    }
    multiply_x(q_, 0);
  }

  void* x() const { return x_; }

  std::vector<NewtonSchulz::Pass> passes;
  std::vector<NewtonSchulz::Reader> readers;

 private:
  void* at(void* base, std::int64_t elements) const {
    return advance(base, elements * backend_->traits().scratch_dtype.bytes());
  }
  void* after(void* squares) const { return at(squares, batch_->count() * side_ * side_); }

  // Both factors carry the scratch's scale, and the result is to carry it once.
  void record(Product product, bool same_pass = false) {
    product.alpha /= kScratchScale;
    if (!same_pass) passes.emplace_back();
    // Each pass starts where the one before ended.
    product.backwards = passes.size() % 2 == 1;
    passes.back().products.push_back(backend_->plan_product(product, workspace_));
  }

  // Of the latest product, whose first matrix has its square at that offset.
  void note_reader(std::int64_t squares, bool twice) {
    if (given_)
      readers.push_back({passes.back().products.back().get(), squares / side_ / side_, twice});
  }

  // to = alpha left right + beta added, where `added` is `left` unless given.
  void square(void* to, void* left, Product::Operand right, double alpha, double beta,
              void* added = nullptr) {
    right.symmetric = true;
    record({{left, false, true},
            right,
            added != nullptr ? added : left,
            to,
            side_,
            side_,
            side_,
            batch_->count(),
            static_cast<float>(alpha),
            static_cast<float>(beta),
            true});
  }

  // Calls `body` with each stack and the offsets of its first X and its first square.
  template <class Body>
  void each_stack(Body body) const {
    std::int64_t x = 0;
    std::int64_t squares = 0;
    for (const Batch::Stack& stack : batch_->stacks) {
      body(stack, x, squares);
      x += stack.elements();
      squares += stack.count * side_ * side_;
    }
  }

  // A tall matrix stays as it lies: R = X^T X here, and the factor goes on its right below.
  void gram_matrix() {
    each_stack([&](const Batch::Stack& stack, std::int64_t x, std::int64_t squares) {
      const bool tall = stack.rows > stack.cols;
      record({{at(x_, x), tall},
              {at(x_, x), !tall},
              nullptr,
              at(r_, squares),
              side_,
              side_,
              std::max(stack.rows, stack.cols),
              stack.count,
              1,
              0,
              true},
             x > 0);
      note_reader(squares, true);
    });
  }

  // X = factor X + beta X.
  void multiply_x(void* factor, double beta) {
    each_stack([&](const Batch::Stack& stack, std::int64_t x, std::int64_t squares) {
      const bool tall = stack.rows > stack.cols;
      const Product::Operand matrix{at(x_, x)};
      const Product::Operand other{at(factor, squares), tall, true};
      record({tall ? matrix : other, tall ? other : matrix, beta != 0 ? matrix.data : nullptr,
              at(next_x_, x), stack.rows, stack.cols, side_, stack.count, 1,
              static_cast<float>(beta), false},
             x > 0);
      note_reader(squares, false);
    });
    given_ = false;
    std::swap(x_, next_x_);
  }

  Backend* backend_;
  const Batch* batch_;
  void* workspace_;
  std::int64_t side_;
  void* x_;
  void* next_x_;
  void* r_;
  void* z_;
  void* p_;
  void* q_;
  bool given_ = true;  // X has not been replaced yet.
};

}  // namespace

Schedule polar_express() {
  return {{7.892583, -20.383014, 13.555306},
          {3.911485, -2.546464, 0.426899},
          {3.760658, -2.512819, 0.432365},
          {3.160400, -2.149650, 0.399637},
          {2.191097, -1.441662, 0.328146}};
}

void check_schedule(const Scope& scope, const Schedule& schedule) {
  if (schedule.size() > kMostSteps) {
    throw ValueError(
        cat(scope, "ns_steps is ", schedule.size(), ", expected at most ", kMostSteps));
  }
  for (const Quintic& step : schedule) {
    for (const double value : {step.a, step.b, step.c}) {
      check_amount(scope, "the size of one of ns_coefficients", std::abs(value));
    }
  }
  constexpr int kSamples = 1000;
  for (int sample = kSamples; sample > 0; --sample) {
    const double value = static_cast<double>(sample) / kSamples;
    if (!stays_in_range(schedule, value)) {
      throw ValueError(cat(scope, "ns_coefficients diverge from a singular value of ", value,
                           ", expected steps that keep all of (0, 1] below ", kLargestSingularValue,
                           " with gains below ", kLargestFactor / 2));
    }
  }
}

bool gram_form_pays(std::int64_t rows, std::int64_t cols) {
  // Five plain steps cost 20 m n^2 + 10 n^3 operations, and the Gram form 8 m n^2 + 28 n^3.
  const auto [n, m] = std::minmax(rows, cols);
  return n >= kShortestGramSide && 2 * m > 3 * n;
}

std::int64_t Batch::count() const {
  std::int64_t total = 0;
  for (const Stack& stack : stacks) total += stack.count;
  return total;
}

std::int64_t Batch::elements() const {
  std::int64_t total = 0;
  for (const Stack& stack : stacks) total += stack.elements();
  return total;
}

std::int64_t Batch::scratch_elements() const {
  const std::int64_t side = stacks.front().side();
  return 2 * elements() + (gram ? 4 : 2) * count() * side * side;
}

NewtonSchulz::NewtonSchulz(Backend& backend, const Batch& batch, void* scratch, void* workspace)
    : backend_(&backend) {
  Recorder recorder(backend, batch, scratch, workspace);
  std::span<const Quintic> left = batch.schedule;
  for (std::size_t most = 2; !left.empty(); most = 3) {
    const std::size_t length = batch.gram ? run_length(left, most) : 1;
    if (length == 1) {
      recorder.plain_step(left.front());
    } else {
      recorder.gram_steps(left.first(length));
    }
    left = left.subspan(length);
  }
  passes_ = std::move(recorder.passes);
  readers_ = std::move(recorder.readers);
  result_ = recorder.x();
  for (const Pass& pass : passes_)
    linked_ &= std::ranges::all_of(pass.products, &PlannedProduct::links);
  if (!linked_) return;
  for (const Pass& pass : passes_)
    std::ranges::for_each(pass.products, &PlannedProduct::leave_unmirrored);
}

void NewtonSchulz::take_factors(const float* factors, const float* squared_factors) {
  const auto able = [](const Reader& each) { return each.product->factors() != nullptr; };
  has_factors_ = !readers_.empty() && std::ranges::all_of(readers_, able);
  if (!has_factors_) return;
  for (const auto& [product, first, twice] : readers_)
    *product->factors() = (twice ? squared_factors : factors) + first;
}

void NewtonSchulz::run(std::span<const NewtonSchulz> iterations, Stream stream) {
  std::size_t turns = 0;
  for (const NewtonSchulz& each : iterations) turns = std::max(turns, each.passes_.size());
  const NewtonSchulz* in_front = nullptr;  // Whose linked product is the last on the stream.
  for (std::size_t turn = 0; turn < turns; ++turn) {
    for (const NewtonSchulz& own : iterations) {
      if (turn >= own.passes_.size()) continue;
      const auto& [products, diagonal] = own.passes_[turn];
      bool beside = in_front != nullptr && in_front != &own;
      for (const auto& product : products) {
        own.linked_&& beside ? product->run_beside(stream) : product->run(stream);
        beside = true;
      }
      in_front = own.linked_ ? &own : nullptr;
      if (diagonal.matrices == nullptr) continue;
      own.backend_->add_diagonal(diagonal, stream);
      in_front = nullptr;
    }
  }
}

void NewtonSchulz::shift(std::intptr_t bytes) {
  for (Pass& pass : passes_) {
    for (const auto& product : pass.products) product->shift(bytes);
    pass.diagonal.matrices = shifted(pass.diagonal.matrices, bytes);
  }
  result_ = shifted(result_, bytes);
}

}  // namespace shardstep
