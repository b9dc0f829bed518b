// Matrix products through cuBLASLt. Algorithms come from its heuristic and never from timing, so
// that every run and every rank computes the same bits.
#include <cublasLt.h>

#include <map>
#include <mutex>

#include "base/library.hpp"
#include "base/table.hpp"
#include "base/text.hpp"
#include "runtime/cuda_backend.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cuda {
namespace {

struct Blas {
  static const Blas& get() {
    static const Blas* const blas = new Blas;
    return *blas;
  }

  static constexpr int kMajor = CUDART_VERSION / 1000;
  Library library{"cublasLt",
                  {cat("libcublasLt.so.", kMajor)},
                  cat("matrix products on a GPU need cuBLAS for CUDA ", kMajor,
                      "; install shardstep's extra [cu", kMajor, "]")};
  SHARDSTEP_IMPORT(cublasLt, Create);
  SHARDSTEP_IMPORT(cublasLt, GetStatusString);
  SHARDSTEP_IMPORT(cublasLt, Matmul);
  SHARDSTEP_IMPORT(cublasLt, MatmulAlgoGetHeuristic);
  SHARDSTEP_IMPORT(cublasLt, MatmulDescCreate);
  SHARDSTEP_IMPORT(cublasLt, MatmulDescDestroy);
  SHARDSTEP_IMPORT(cublasLt, MatmulDescSetAttribute);
  SHARDSTEP_IMPORT(cublasLt, MatmulPreferenceCreate);
  SHARDSTEP_IMPORT(cublasLt, MatmulPreferenceDestroy);
  SHARDSTEP_IMPORT(cublasLt, MatmulPreferenceSetAttribute);
  SHARDSTEP_IMPORT(cublasLt, MatrixLayoutCreate);
  SHARDSTEP_IMPORT(cublasLt, MatrixLayoutDestroy);
  SHARDSTEP_IMPORT(cublasLt, MatrixLayoutSetAttribute);
};

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string message =
      cat("cuBLASLt failed in a matrix product: ", Blas::get().GetStatusString(status));
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw OutOfMemoryError(message);
  throw Error(message);
}

template <class Object, class... Args>
std::shared_ptr<Object> create(auto make, cublasStatus_t (*destroy)(Object*), Args... args) {
  Object* object = nullptr;
  check(make(&object, args...));
  return {object, destroy};
}

void set(auto setter, const auto& object, auto attribute, auto value) {
  check(setter(object.get(), attribute, &value, sizeof value));
}

// For the current device, which is `index`. Handles are never destroyed.
cublasLtHandle_t handle_for(int index) {
  static std::mutex mutex;
  static auto* const handles = new std::map<int, cublasLtHandle_t>;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = (*handles)[index];
  if (handle == nullptr) check(Blas::get().Create(&handle));
  return handle;
}

// A batch of row-major matrices, as they lie in memory.
struct Matrices {
  cudaDataType type;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t pitch;
  std::uint32_t alignment;  // In bytes.
  bool transposed = false;
  std::int64_t stride = 0;  // From one to the next.
};

// d = alpha op(a) op(b) + beta c, with c laid out as d.
struct Problem {
  Matrices a;
  Matrices b;
  Matrices d;
  std::int64_t batch;
  cublasComputeType_t arithmetic;
  std::size_t workspace_bytes;
  cublasLtPointerMode_t factors = CUBLASLT_POINTER_MODE_HOST;  // Where alpha and beta lie.
};

// cuBLASLt is column-major, so it is asked for d^T = op(b)^T op(a)^T.
class Algorithm {
 public:
  struct Arguments {
    const void* a;
    const void* b;
    const void* c;  // Null when beta is zero.
    void* d;
    const float* alpha;
    const float* beta;
    void* workspace;
  };

  Algorithm(int index, const Problem& problem) : index_(index), problem_(problem) {
    const DeviceScope scope(index_);
    handle_ = handle_for(index_);
    operation_ =
        create(blas_->MatmulDescCreate, blas_->MatmulDescDestroy, problem.arithmetic, CUDA_R_32F);
    set(blas_->MatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSA,
        problem.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(blas_->MatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSB,
        problem.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(blas_->MatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_POINTER_MODE,
        problem.factors);
    a_ = describe(problem.a);
    b_ = describe(problem.b);
    d_ = describe(problem.d);
    choose();
  }

  void run(const Arguments& given, Stream stream) const {
    const DeviceScope scope(index_);
    check(blas_->Matmul(handle_, operation_.get(), given.alpha, given.b, b_.get(), given.a,
                        a_.get(), given.beta, given.c != nullptr ? given.c : given.d, d_.get(),
                        given.d, d_.get(), &choice_.algo, given.workspace, problem_.workspace_bytes,
                        native(stream)));
  }

 private:
  using Layout = std::shared_ptr<cublasLtMatrixLayoutOpaque_t>;

  Layout describe(const Matrices& matrices) const {
    Layout layout = create(blas_->MatrixLayoutCreate, blas_->MatrixLayoutDestroy, matrices.type,
                           matrices.cols, matrices.rows, matrices.pitch);
    set(blas_->MatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<std::int32_t>(problem_.batch));
    set(blas_->MatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        matrices.stride);
    return layout;
  }

  void choose() {
    const auto wishes = create(blas_->MatmulPreferenceCreate, blas_->MatmulPreferenceDestroy);
    const auto wish = [&](auto attribute, auto value) {
      set(blas_->MatmulPreferenceSetAttribute, wishes, attribute, value);
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{problem_.workspace_bytes});
    // The other schemes keep partial sums in the result's type.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem_.b.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem_.a.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem_.d.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem_.d.alignment);
    int found = 0;
    check(blas_->MatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(), d_.get(),
                                        d_.get(), wishes.get(), 1, &choice_, &found));
    if (found == 0) {
      const Matrices& a = problem_.a;
      throw Error(cat("cuBLASLt has no kernel for ", problem_.batch, " products of ",
                      problem_.d.rows, " by ", a.transposed ? a.rows : a.cols, " by ",
                      problem_.d.cols));
    }
  }

  const Blas* blas_ = &Blas::get();
  int index_;
  Problem problem_;
  cublasLtHandle_t handle_ = nullptr;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  Layout a_;
  Layout b_;
  Layout d_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

// Computes d in bands of rows. With several, each ends at the diagonal, and the rest is mirrored.
class LtProduct final : public PlannedProduct {
 public:
  LtProduct(int index, const Product& product, std::int64_t height, const Flat& workspace)
      : index_(index), product_(product), height_(height), workspace_(workspace.data) {
    const auto [m, n, k] = std::array{product.m, product.n, product.k};
    for (std::int64_t row = 0; row < m; row += height) {
      const std::int64_t rows = std::min(height, m - row);
      const std::int64_t cols = height < m ? row + rows : n;
      bands_.emplace_back(
          index,
          Problem{part({rows, k}, {m, k}, product.a.transposed),
                  part({k, cols}, {k, n}, product.b.transposed), part({rows, cols}, {m, n}, false),
                  product.batch, CUBLAS_COMPUTE_32F, static_cast<std::size_t>(workspace.bytes())});
    }
  }

  void run(Stream stream) override {
    const Product& all = product_;
    std::int64_t row = 0;
    for (const Algorithm& band : bands_) {
      const std::int64_t in_a = bytes_of<Float16>(all.a.transposed ? row : row * all.k);
      const std::int64_t in_d = bytes_of<Float16>(row * all.n);
      band.run({shifted(all.a.data, in_a), all.b.data, shifted(all.c, in_d), shifted(all.d, in_d),
                &all.alpha, &all.beta, workspace_},
               stream);
      row += height_;
    }
    if (bands_.size() > 1) backend(index_).mirror({all.d, all.n, all.batch, height_}, stream);
  }

  void shift(std::intptr_t bytes) override {
    product_.shift(bytes);
    workspace_ = shifted(workspace_, bytes);
  }

 private:
  using Sides = std::pair<std::int64_t, std::int64_t>;

  static Matrices part(Sides own, Sides whole, bool transposed) {
    if (transposed) std::swap(own.first, own.second);
    const std::int64_t pitch = transposed ? whole.first : whole.second;
    // Sides are multiples of 8, and heights of 64.
    return {CUDA_R_16F, own.first, own.second, pitch, 128, transposed, whole.first * whole.second};
  }

  int index_;
  Product product_;
  std::int64_t height_;
  void* workspace_;
  std::vector<Algorithm> bands_;
};

cudaDataType type_of(Scalar scalar) {
  if (scalar == Scalar::kFloat32) return CUDA_R_32F;
  return scalar == Scalar::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F;
}

}  // namespace

std::unique_ptr<PlannedProduct> plan_with_blas(int index, const Product& product,
                                               std::int64_t height, const Flat& workspace) {
  return std::make_unique<LtProduct>(index, product, height, workspace);
}

void multiply_with_blas(int index, const Multiplication& product, const Flat& workspace,
                        Stream stream) {
  const auto& [a, b, scalar, d, pitch, m, n, k, adds, tf32, result, factor] = product;
  const auto operand = [&](const Multiplication::Operand& of, std::int64_t rows,
                           std::int64_t cols) {
    if (of.transposed) std::swap(rows, cols);
    return Matrices{type_of(product.scalar), rows, cols, of.pitch, 16, of.transposed};
  };
  const auto bytes = static_cast<std::uint32_t>(scalar_bytes(result));
  const bool aligned = reinterpret_cast<std::uintptr_t>(d) % 16 == 0 && pitch * bytes % 16 == 0;
  const bool rounds = tf32 && scalar == Scalar::kFloat32;
  const Algorithm algorithm(
      index, {operand(a, m, k),
              operand(b, k, n),
              {type_of(result), m, n, pitch, aligned ? 16U : bytes},
              1,
              rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
              static_cast<std::size_t>(workspace.bytes()),
              factor != nullptr ? CUBLASLT_POINTER_MODE_DEVICE : CUBLASLT_POINTER_MODE_HOST});
  const float alpha = 1;
  const float beta = adds ? 1 : 0;
  algorithm.run({a.data, b.data, d, d, factor != nullptr ? factor : &alpha,
                 factor != nullptr ? factor + Multiplication::kZeroAt : &beta, workspace.data},
                stream);
}

std::string blas_path() { return Blas::get().library.path_of("cublasLtMatmul"); }

}  // namespace shardstep::cuda
