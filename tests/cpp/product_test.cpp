// The GPU's products against a plain one, on small integers, whose sums are exact in any order.
#include <random>

#include "base/table.hpp"
#include "support.hpp"

namespace shardstep {
namespace {

struct Case {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  std::int64_t batch;
  bool symmetric;
  float beta;
  int layout;  // 0: b is transposed. 1: neither is. 2: a is.
};

// Three matrices stand for the whole batch, in turn. Each is logical and row-major here.
class Operands {
 public:
  static constexpr int kKinds = 3;

  explicit Operands(const Case& test) : test_(test) {
    std::mt19937 random(0);
    const auto draw = [&](std::int64_t count) {
      std::vector<float> values(kKinds * count);
      for (float& value : values) value = static_cast<float>(random() % 5) - 2;
      return values;
    };
    a = draw(test.m * test.k);
    b = draw(test.k * test.n);
    c = draw(test.m * test.n);
    // b is a^T with each row scaled, so that the two differ and their product is symmetric.
    for (std::int64_t kind = 0; test.symmetric && kind < kKinds; ++kind) {
      for (std::int64_t j = 0; j < test.n; ++j) {
        for (std::int64_t l = 0; l < test.k; ++l)
          b[(kind * test.k + l) * test.n + j] =
              a[(kind * test.m + j) * test.k + l] * static_cast<float>(l % 3 - 1);
        for (std::int64_t i = 0; i < j; ++i)
          c[(kind * test.m + i) * test.n + j] = c[(kind * test.m + j) * test.n + i];
      }
    }
  }

  std::vector<float> expected(float alpha, std::int64_t kind) const {
    const auto [m, n, k, batch, symmetric, beta, layout] = test_;
    std::vector<float> d(m * n);
    for (std::int64_t i = 0; i < m; ++i) {
      for (std::int64_t l = 0; l < k; ++l) {
        const float left = a[(kind * m + i) * k + l];
        for (std::int64_t j = 0; j < n; ++j) d[i * n + j] += left * b[(kind * k + l) * n + j];
      }
    }
    for (std::int64_t i = 0; i < m * n; ++i)
      d[i] = widen(narrow<Float16>(alpha * d[i] + beta * c[kind * m * n + i]));
    return d;
  }

  Tensor upload(std::vector<float>& values, std::int64_t rows, std::int64_t cols,
                bool transposed) const {
    const Shape shape = transposed ? Shape{cols, rows} : Shape{rows, cols};
    const Shape strides = transposed ? Shape{1, cols} : Shape{cols, 1};
    const Tensor all = Tensor::empty({test_.batch, rows * cols}, kFloat16, Device::cuda());
    const auto at = [&](std::int64_t matrix) {
      return advance(all.data(), 2 * matrix * rows * cols);
    };
    for (std::int64_t matrix = 0; matrix < test_.batch; ++matrix) {
      if (matrix >= kKinds) {
        backend_for(all.device()).transfer(at(matrix), at(matrix - kKinds), 2 * rows * cols, {});
      } else {
        Tensor({at(matrix), kFloat16, all.device(), shape})
            .copy_from(
                Tensor({&values[matrix * rows * cols], kFloat32, Device::cpu(), shape, strides}));
      }
    }
    return all;
  }

  std::vector<float> a;
  std::vector<float> b;
  std::vector<float> c;

 private:
  Case test_;
};

class ProductTest : public OnEachDevice {
 protected:
  static void check_general(const char* who) {
    for (int layout = 0; layout < 3; ++layout) {
      check({8, 648, 72, 2, false, 0, layout}, who);
      check({392, 136, 600, 5, false, 3, layout}, who);
    }
  }

  static void check(const Case& test, const char* who = "hopper") {
    const auto [m, n, k, batch, symmetric, beta, layout] = test;
    SCOPED_TRACE(testing::Message()
                 << who << " " << m << "x" << n << "x" << k << " times " << batch << ", symmetric "
                 << symmetric << ", beta " << beta << ", layout " << layout);
    const ProductsBy products(who);
    Operands operands(test);
    const Tensor a = operands.upload(operands.a, m, k, layout == 2);
    const Tensor b = operands.upload(operands.b, k, n, layout == 0);
    const Tensor c = operands.upload(operands.c, m, n, false);
    // One matrix more, which must stay zero.
    const Tensor d = Tensor::zeros({batch + 1, m * n}, kFloat16, GetParam());
    Backend& backend = backend_for(GetParam());
    const Buffer workspace = backend.allocate(backend.traits().workspace_bytes);
    const auto planned = backend.plan_product({{a.data(), layout == 2},
                                               {b.data(), layout == 0},
                                               beta != 0 ? c.data() : nullptr,
                                               d.data(),
                                               m,
                                               n,
                                               k,
                                               batch,
                                               0.25F,
                                               beta,
                                               symmetric},
                                              workspace.get());
    planned->run({});

    std::vector<std::vector<float>> expected;
    for (std::int64_t kind = 0; kind < std::min<std::int64_t>(batch, Operands::kKinds); ++kind)
      expected.push_back(operands.expected(0.25F, kind));
    for (std::int64_t matrix = std::max<std::int64_t>(batch - 100, 0); matrix <= batch; ++matrix) {
      const std::vector<float> found =
          read(Tensor({advance(d.data(), 2 * matrix * m * n), kFloat16, GetParam(), Shape{m * n}}));
      const std::vector<float> wanted =
          matrix < batch ? expected[matrix % Operands::kKinds] : std::vector<float>(m * n);
      const auto at = std::ranges::mismatch(found, wanted).in1 - found.begin();
      ASSERT_EQ(at, m * n) << "matrix " << matrix << ", row " << at / n << ", column " << at % n;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, ProductTest, testing::Values(Device::cuda()), device_name);

TEST_P(ProductTest, ASymmetricResultOfAnySize) {
  for (int layout = 0; layout < 3; ++layout) {
    for (const float beta : {0.0F, -1.5F}) {
      for (const auto& [n, k] :
           {std::pair{8, 8}, {72, 1000}, {200, 520}, {256, 64}, {264, 136}, {584, 584}})
        check({n, n, k, 4, true, beta, layout});
    }
  }
  check({2312, 2312, 72, 1, true, 2, 0});
}

TEST_P(ProductTest, AGeneralResultOfAnySize) { check_general("hopper"); }

TEST_P(ProductTest, CublasGivesTheSame) { check_general("cublas"); }

TEST_P(ProductTest, CublasComputesOneTriangleInBands) {
  for (int layout = 0; layout < 3; ++layout) {
    check({1096, 1096, 72, 40, true, -1.5F, layout}, "cublas");
    check({1024, 1024, 136, 40, true, 0, layout}, "cublas");
  }
}

TEST_P(ProductTest, TheMirrorCompletesEachBandAndLeavesTheRest) {
  constexpr std::int64_t kSide = 200;
  constexpr std::int64_t kHeight = 128;
  std::vector<float> values(2 * kSide * kSide);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 2039);
  const Tensor matrices = make(values, {2, kSide, kSide}).to(GetParam(), kFloat16);
  backend_for(GetParam()).mirror({matrices.data(), kSide, 2, kHeight}, {});
  for (float* matrix : {values.data(), values.data() + kSide * kSide}) {
    for (std::int64_t row = 0; row < kHeight; ++row) {
      for (std::int64_t col = kHeight; col < kSide; ++col)
        matrix[row * kSide + col] = matrix[col * kSide + row];
    }
  }
  EXPECT_EQ(read(matrices), values);
}

TEST_P(ProductTest, EachClusterTakesManyTiles) {
  check({456, 456, 576, 100, true, -1.5F, 1});
  check({456, 456, 576, 100, true, 0, 2});
}

TEST_P(ProductTest, OffsetsPass2To31) { check({520, 520, 520, 8000, true, -1.5F, 0}); }

}  // namespace
}  // namespace shardstep
