#pragma once

#include <nlohmann/json.hpp>

#include "network/engine.hpp"

namespace lockstep::detail::inline network {

/// The arrays that a compiled program takes. Such a program checks nothing itself, and would read
/// past the end of an array that is too small.
///
/// A size, and a condition on sizes, is an expression in JSON: a number, the name of a free size,
/// or a list of an operation and its operands.
class Signature {
 public:
  explicit Signature(const nlohmann::json& program);

  /// Throws unless the call's inputs, and what it is given, fit.
  void check(const PassCall& call) const;

 private:
  struct Form {
    DType type;
    nlohmann::json shape;
    nlohmann::json indices;  ///< Null unless the array holds indices.
  };
  using Sizes = std::map<std::string, std::int64_t>;

  static void check_array(const ArrayView& array, const Form& form, Sizes& sizes,
                          std::string_view kind, std::size_t index);

  std::vector<Form> inputs_, given_;
  nlohmann::json conditions_;
};

/// The type that `name_of` calls `name`.
DType dtype_named(std::string_view name);

/// Refuses a list of arrays that is not as long as it should be. `kind` is what one is called.
void require_arrays(std::size_t given, std::size_t wanted, std::string_view kind);

}  // namespace lockstep::detail::inline network
