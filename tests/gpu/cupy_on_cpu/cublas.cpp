// The functions of cuBLAS that mindlayers calls itself. blas.py makes the products.
#include <stddef.h>

struct Handle {
  void* stream;
  bool has_workspace;
};
typedef long long Word;
typedef const void* In;

extern "C" {

int (*emu_product)(void* stream, bool has_workspace, const Word* arguments);

int cublasCreate_v2(Handle** handle) {
  static Handle handles[4096];
  static int count;
  *handle = &handles[count++];
  return 0;
}

int cublasGetVersion_v2(Handle*, int* version) {
  *version = 130000;
  return 0;
}

int cublasSetStream_v2(Handle* handle, void* stream) {
  *handle = {stream, false};
  return 0;
}

int cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t size) {
  handle->has_workspace = workspace && size;
  return (size_t)workspace % 256 ? 7 : 0;
}

int cublasGemmStridedBatchedEx(Handle* handle, int transpose_a, int transpose_b, int m, int n,
                               int k, In alpha, In a, int a_type, int lda, Word a_step, In b,
                               int b_type, int ldb, Word b_step, In beta, void* c, int c_type,
                               int ldc, Word c_step, int batch, int compute, int algorithm) {
  Word arguments[] = {0, transpose_a, transpose_b, m, n, k, (Word)alpha,
                      (Word)a, a_type, lda, a_step, (Word)b, b_type, ldb, b_step,
                      (Word)beta, (Word)c, c_type, ldc, c_step, batch, compute};
  return algorithm == -1 ? emu_product(handle->stream, handle->has_workspace, arguments) : 7;
}

int cublasGemmEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k, In alpha,
                 In a, int a_type, int lda, In b, int b_type, int ldb, In beta, void* c,
                 int c_type, int ldc, int compute, int algorithm) {
  return cublasGemmStridedBatchedEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, a_type,
                                    lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute,
                                    algorithm);
}
}
