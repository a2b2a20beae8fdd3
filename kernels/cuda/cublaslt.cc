// Asks cuBLASLt for algorithms that may keep one accumulator along K: tensor cores, fp32 sums, and
// no reduction with which to split it. Whether they do is for the tuner to find out. The library is
// half a gigabyte, so it is loaded and not linked.

#include "kernels/cuda/cublaslt.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <array>
#include <memory>
#include <span>

#include "absl/strings/str_cat.h"

namespace lockstep::cuda {
namespace {

constexpr int kCandidates = 8;

// Every function is in every release with this header's major number.
#define LS_LT(name) reinterpret_cast<decltype(&cublasLt##name)>(dlsym(Module(), "cublasLt" #name))

void* Module() {
  static void* const module =
      dlopen(absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR).c_str(), RTLD_NOW | RTLD_LOCAL);
  return module;
}

// cuBLASLt is column-major, so it computes the transpose: weight^T as A, by x as B.
struct Problem {
  explicit Problem(const LibraryShape& shape) {
    const auto lay_out = [](cublasLtMatrixLayout_t* layout, int rows, int cols) {
      return LS_LT(MatrixLayoutCreate)(layout, CUDA_R_16BF, rows, cols, rows) == 0;
    };
    const int32_t transpose = CUBLAS_OP_T;
    valid = LS_LT(MatmulDescCreate)(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F) == 0 &&
            LS_LT(MatmulDescSetAttribute)(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                                          sizeof(transpose)) == 0 &&
            lay_out(&weight, shape.inputs, shape.outputs) &&
            lay_out(&x, shape.inputs, shape.rows) && lay_out(&out, shape.outputs, shape.rows);
  }
  Problem(const Problem&) = delete;
  Problem& operator=(const Problem&) = delete;
  ~Problem() {
    for (cublasLtMatrixLayout_t layout : {weight, x, out}) {
      if (layout != nullptr) LS_LT(MatrixLayoutDestroy)(layout);
    }
    if (operation != nullptr) LS_LT(MatmulDescDestroy)(operation);
  }

  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatrixLayout_t weight = nullptr, x = nullptr, out = nullptr;
  bool valid = false;
};

std::vector<cublasLtMatmulAlgo_t> FindAlgorithms(cublasLtHandle_t handle, const Problem& problem,
                                                 uint64_t workspace_bytes) {
  cublasLtMatmulPreference_t preference = nullptr;
  if (!problem.valid || LS_LT(MatmulPreferenceCreate)(&preference) != 0) return {};
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return LS_LT(MatmulPreferenceSetAttribute)(preference, attribute, &value, sizeof(value)) == 0;
  };
  constexpr uint64_t kTensorCoresAlone =
      ~CUBLASLT_NUMERICAL_IMPL_FLAGS_OP_TYPE_MASK | CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK;
  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> results{};
  int count = 0;
  const bool found = prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes) &&
                     prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{0}) &&
                     prefer(CUBLASLT_MATMUL_PREF_IMPL_MASK, kTensorCoresAlone) &&
                     LS_LT(MatmulAlgoGetHeuristic)(handle, problem.operation, problem.weight,
                                                   problem.x, problem.out, problem.out, preference,
                                                   kCandidates, results.data(), &count) == 0;
  LS_LT(MatmulPreferenceDestroy)(preference);

  std::vector<cublasLtMatmulAlgo_t> algorithms;
  for (const auto& result : std::span(results).first(found ? count : 0)) {
    if (result.state == CUBLAS_STATUS_SUCCESS) algorithms.push_back(result.algo);
  }
  return algorithms;
}

}  // namespace

Library OpenCublasLt(const std::function<cudaStream_t()>& stream) {
  cublasLtHandle_t created = nullptr;
  if (Module() == nullptr || LS_LT(Create)(&created) != 0) {
    const std::string error =
        absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR,
                     Module() == nullptr ? " is not on the library path" : " does not start");
    return [error](const LibraryShape&, const LibraryWorkspace&) {
      return LibraryOffer{.error = error};
    };
  }
  const std::shared_ptr<cublasLtContext> handle(created, LS_LT(Destroy));
  const auto matmul = LS_LT(Matmul);

  return [=](const LibraryShape& shape, const LibraryWorkspace& workspace) {
    const auto problem = std::make_shared<Problem>(shape);
    LibraryOffer offer;
    for (const cublasLtMatmulAlgo_t& algorithm :
         FindAlgorithms(handle.get(), *problem, workspace.bytes)) {
      offer.kernels.emplace_back([=](const void* x, const void* weight, void* out) {
        const float alpha = 1, beta = 0;
        const cublasStatus_t status =
            matmul(handle.get(), problem->operation, &alpha, weight, problem->weight, x, problem->x,
                   &beta, out, problem->out, out, problem->out, &algorithm, workspace.data.get(),
                   workspace.bytes, stream());
        return status == CUBLAS_STATUS_SUCCESS;
      });
    }
    return offer;
  };
}

}  // namespace lockstep::cuda
