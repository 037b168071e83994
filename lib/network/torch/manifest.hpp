#pragma once

#include <array>

#include "network/torch/signature.hpp"

namespace lockstep::detail::inline network {

/// Where a package is about to run.
struct Platform {
  std::string torch;  ///< Such as "2.11".
  int capability;     ///< Of the GPU; 0 on the CPU.
};

/// The names of a package's programs, in the order of `Pass`.
inline constexpr std::array program_names = {"forward", "backward", "adjoint"};

/// What a package says about itself. lockstep/torch/package.py writes it.
struct Manifest {
  struct Program {
    Signature signature;
    std::vector<int> gradients;  ///< The tensors whose gradients it returns.
    bool is_random;
    /// Whether it adds floating-point numbers in no fixed order when it has several threads.
    bool has_atomics;
  };

  /// Throws unless the package's machine code can run here.
  Manifest(std::string_view text, const Platform& platform);

  std::vector<ModuleTensor> tensors;
  std::vector<Program> programs;
};

}  // namespace lockstep::detail::inline network
