#pragma once

#include <algorithm>
#include <vector>

#include "../blas/blas.hpp"

namespace muon {

/// Moves a matrix's singular values towards 1, by five Newton-Schulz iterations with the
/// coefficients of Muon (Jordan and others, 2024).
inline void orthogonalise(float* matrix, int rows, int columns) {
  constexpr float a = 3.4445F, b = -4.7750F, c = 2.0315F;
  // A tall matrix is a wide one in column-major order, so the products are always the small ones.
  const auto order = rows <= columns ? CblasRowMajor : CblasColMajor;
  const int m = std::min(rows, columns), n = std::max(rows, columns);
  const std::size_t size = std::size_t{1} * m * n;
  std::vector<float> gram(std::size_t{1} * m * m), polynomial, next;

  cblas_sscal(m * n, 1 / std::max(cblas_snrm2(m * n, matrix, 1), 1e-7F), matrix, 1);
  for (int iteration = 0; iteration < 5; ++iteration) {
    // X = a X + (b A + c A A) X, where A = X X'
    cblas_sgemm(order, CblasNoTrans, CblasTrans, m, m, n, 1, matrix, columns, matrix, columns, 0,
                gram.data(), m);
    polynomial = gram;
    cblas_sgemm(order, CblasNoTrans, CblasNoTrans, m, m, m, c, gram.data(), m, gram.data(), m, b,
                polynomial.data(), m);
    next.assign(matrix, matrix + size);
    cblas_sgemm(order, CblasNoTrans, CblasNoTrans, m, n, m, 1, polynomial.data(), m, matrix,
                columns, a, next.data(), columns);
    std::ranges::copy(next, matrix);
  }
}

}  // namespace muon
