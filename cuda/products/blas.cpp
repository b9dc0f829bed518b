// Matrix products through cuBLASLt. Algorithms come from its heuristic and never from timing, so
// that every run and every rank computes the same bits.
#include <cublasLt.h>

#include <map>
#include <mutex>

#include "base/library.hpp"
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
                  cat("Muon on a GPU needs cuBLAS for CUDA ", kMajor,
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
      cat("cuBLASLt failed in Muon's products: ", Blas::get().GetStatusString(status));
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

// cuBLASLt is column-major, so it is asked for d^T = op(b)^T op(a)^T.
class LtProduct final : public PlannedProduct {
 public:
  LtProduct(int index, const Product& product, void* workspace, std::size_t workspace_bytes)
      : index_(index), product_(product), workspace_(workspace), workspace_bytes_(workspace_bytes) {
    const DeviceScope scope(index_);
    handle_ = handle_for(index_);
    operation_ =
        create(blas_->MatmulDescCreate, blas_->MatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(blas_->MatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSA,
        product.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(blas_->MatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSB,
        product.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    a_ = describe(product.m, product.k, product.a.transposed);
    b_ = describe(product.k, product.n, product.b.transposed);
    d_ = describe(product.m, product.n, false);
    choose();
  }

  void run(Stream stream) override {
    const DeviceScope scope(index_);
    check(blas_->Matmul(handle_, operation_.get(), &product_.alpha, product_.b.data, b_.get(),
                        product_.a.data, a_.get(), &product_.beta,
                        product_.beta != 0 ? product_.c : product_.d, d_.get(), product_.d,
                        d_.get(), &choice_.algo, workspace_, workspace_bytes_, native(stream)));
  }

  void shift(std::intptr_t bytes) override {
    product_.shift(bytes);
    workspace_ = shifted(workspace_, bytes);
  }

 private:
  using Layout = std::shared_ptr<cublasLtMatrixLayoutOpaque_t>;

  Layout describe(std::int64_t rows, std::int64_t cols, bool transposed) const {
    if (transposed) std::swap(rows, cols);
    Layout layout =
        create(blas_->MatrixLayoutCreate, blas_->MatrixLayoutDestroy, CUDA_R_16F, cols, rows, cols);
    set(blas_->MatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<std::int32_t>(product_.batch));
    set(blas_->MatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        rows * cols);
    return layout;
  }

  void choose() {
    const auto wishes = create(blas_->MatmulPreferenceCreate, blas_->MatmulPreferenceDestroy);
    const auto wish = [&](auto attribute, auto value) {
      set(blas_->MatmulPreferenceSetAttribute, wishes, attribute, value);
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_bytes_});
    // The other schemes keep partial sums in float16.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      wish(operand, std::uint32_t{128});  // Sides are multiples of 8.
    }
    int found = 0;
    check(blas_->MatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(), d_.get(),
                                        d_.get(), wishes.get(), 1, &choice_, &found));
    if (found == 0) {
      throw Error(cat("cuBLASLt has no kernel for ", product_.batch, " products of ", product_.m,
                      " by ", product_.k, " by ", product_.n));
    }
  }

  const Blas* blas_ = &Blas::get();
  int index_;
  Product product_;
  void* workspace_;
  std::size_t workspace_bytes_;
  cublasLtHandle_t handle_ = nullptr;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  Layout a_;
  Layout b_;
  Layout d_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace

std::unique_ptr<PlannedProduct> plan_with_blas(int index, const Product& product, void* workspace,
                                               std::int64_t workspace_bytes) {
  return std::make_unique<LtProduct>(index, product, workspace, workspace_bytes);
}

std::string blas_path() { return Blas::get().library.path_of("cublasLtMatmul"); }

}  // namespace shardstep::cuda
