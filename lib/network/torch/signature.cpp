#include "network/torch/signature.hpp"

#include <fmt/ranges.h>

#include "base/array_view.hpp"

namespace lockstep::detail::inline network {
namespace {

using nlohmann::json;

/// Divides as Python does.
std::int64_t floor_divide(std::int64_t a, std::int64_t b) {
  require(b != 0, "its arrays are too small");
  return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

std::int64_t combine_sizes(std::string_view operation, std::int64_t a, std::int64_t b) {
  if (operation == "+") return a + b;
  if (operation == "*") return a * b;
  if (operation == "**") return b <= 0 ? 1 : a * combine_sizes("**", a, b - 1);
  if (operation == "//") return floor_divide(a, b);
  if (operation == "%") return a - (b * floor_divide(a, b));
  if (operation == "max" || operation == "or") return std::max(a, b);
  if (operation == "min" || operation == "and") return std::min(a, b);
  if (operation == "==") return a == b;
  if (operation == "!=") return a != b;
  if (operation == "<") return a < b;
  if (operation == "<=") return a <= b;
  if (operation == ">") return a > b;
  if (operation == ">=") return a >= b;
  fail(ErrorCode::unsupported, "it was exported by a newer Lockstep");
}

std::int64_t evaluate(const json& expression, const std::map<std::string, std::int64_t>& sizes) {
  if (expression.is_number()) return expression;
  if (expression.is_string()) return sizes.at(expression.get_ref<const std::string&>());
  const auto& operation = expression.at(0).get_ref<const std::string&>();
  std::int64_t value = evaluate(expression.at(1), sizes);
  if (operation == "not") return value == 0;
  for (std::size_t i = 2; i < expression.size(); ++i)
    value = combine_sizes(operation, value, evaluate(expression[i], sizes));
  return value;
}

/// An index out of range would throw inside an OpenMP region, which ends the process.
void check_indices(const Operand& operand, const json& range, std::string_view kind,
                   std::size_t index) {
  if (range.is_null() || operand.on_gpu) return;
  const std::int64_t end = range.at("end");
  const std::int64_t ignored = range.at("ignored");
  const auto check = [&](const auto* values) {
    for (const std::int64_t value : std::span(values, element_count(operand.view->shape()))) {
      require((value >= 0 && value < end) || value == ignored,
              "{} {} has the index {}, and PyTorch's run from 0 to {} there", kind, index + 1,
              value, end - 1);
    }
  };
  if (operand.view->type() == i32) check(static_cast<const std::int32_t*>(operand.view->data()));
  if (operand.view->type() == i64) check(static_cast<const std::int64_t*>(operand.view->data()));
}

}  // namespace

DType dtype_named(std::string_view name) {
  for (int type = 0; type <= static_cast<int>(u64); ++type) {
    if (name == name_of(DType{type})) return DType{type};
  }
  fail(ErrorCode::unsupported, "it has a tensor of the type {}, which Lockstep lacks", name);
}

void require_arrays(std::size_t given, std::size_t wanted, std::string_view kind) {
  require(given == wanted, "it has {} {}{}, and was given {}", wanted, kind, wanted == 1 ? "" : "s",
          given);
}

Signature::Signature(const json& program) : conditions_(program.at("conditions")) {
  for (const json& array : program.at("arrays")) {
    auto& forms = inputs_.size() < program.at("inputs") ? inputs_ : given_;
    forms.push_back(
        {dtype_named(array.at("type").get<std::string>()), array.at("shape"), array.at("indices")});
  }
}

// The first array to have a free size settles it.
void Signature::check_array(const ArrayView& array, const Form& form, Sizes& sizes,
                            std::string_view kind, std::size_t index) {
  const auto fits = [&](const Shape& shape, Sizes& known) {
    return std::ranges::equal(shape, form.shape, [&](std::int64_t size, const json& wanted) {
      if (wanted.is_string()) known.try_emplace(wanted, size);
      return size == evaluate(wanted, known);
    });
  };
  Sizes before = sizes;
  if (array.type() == form.type && fits(array.shape(), sizes)) return;

  std::vector<std::string> axes;
  for (const json& wanted : form.shape) {
    const bool is_free = wanted.is_string() && !before.contains(wanted);
    axes.push_back(is_free ? wanted.get<std::string>() : std::to_string(evaluate(wanted, before)));
  }
  const bool is_reversed =
      array.type() == form.type && fits({array.shape().rbegin(), array.shape().rend()}, before);
  fail(ErrorCode::invalid_argument, "{} {} is {}, and must be {}[{}]{}", kind, index + 1,
       describe(array), name_of(form.type), fmt::join(axes, ","),
       is_reversed ? ". These are PyTorch's axes: Fortran's are the reverse, with the samples last."
                   : "");
}

void Signature::check(const PassCall& call) const {
  require_arrays(call.inputs.size(), inputs_.size(), "input");
  require_arrays(call.given.size(), given_.size(), name_of_given(call.pass));
  Sizes sizes;
  const auto check_all = [&](const auto& operands, const auto& forms, std::string_view kind) {
    for (std::size_t i = 0; i < forms.size(); ++i) {
      check_array(*operands[i].view, forms[i], sizes, kind, i);
      check_indices(operands[i], forms[i].indices, kind, i);
    }
  };
  check_all(call.inputs, inputs_, "input");
  check_all(call.given, given_, name_of_given(call.pass));
  for (const json& condition : conditions_) {
    if (evaluate(condition.at("test"), sizes) != 0) continue;
    std::vector<std::string> values;
    for (const auto& [name, size] : sizes) values.push_back(fmt::format("{} = {}", name, size));
    fail(ErrorCode::invalid_argument,
         "it was compiled only for sizes that satisfy {}, and was given {}",
         condition.at("text").get<std::string>(), fmt::join(values, ", "));
  }
}

}  // namespace lockstep::detail::inline network
